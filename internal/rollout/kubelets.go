package rollout

import (
	"context"
	"net"
	"time"

	"golang.org/x/sync/errgroup"
)

// dialTime lets a lost SYN be sent twice more.
const dialTime = 5 * time.Second

// prober dials kubelets, once for each step of a node's trial.
type prober struct {
	// answered holds the report on which each node's kubelet last answered.
	answered map[string]Report
}

func (p *prober) answer(ctx context.Context, members []member) []bool {
	const dialsAtOnce = 512
	answers := make([]bool, len(members))
	var dials errgroup.Group
	dials.SetLimit(dialsAtOnce)
	for i, m := range members {
		inTrial := m.Status.Progress == Trying || m.Status.Progress == Soaked
		if answers[i] = inTrial && p.answered[m.Name] == m.Status; answers[i] {
			continue
		}
		dials.Go(func() error {
			conn, err := (&net.Dialer{Timeout: dialTime}).DialContext(ctx, "tcp", m.node.Kubelet.String())
			if answers[i] = err == nil; err == nil {
				_ = conn.Close()
			}
			return nil
		})
	}
	_ = dials.Wait()
	p.answered = map[string]Report{}
	for i, m := range members {
		if answers[i] {
			p.answered[m.Name] = m.Status
		}
	}
	return answers
}
