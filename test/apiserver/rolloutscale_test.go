//go:build apiserver

package apiserver

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy/config"
	"portguard/internal/rollout"
)

// BenchmarkRollout has the real controller bring a change to 500 and then 5,000 simulated nodes. It ignores b.N.
// A cost for each node that stays the same at both sizes does not grow with the square of the cluster.
func BenchmarkRollout(b *testing.B) {
	installRollouts(b)
	labtest.Check(b, control.LocalRoute("172.16.0.0/16"))
	labtest.Echo(b, control, "tcp", kubeletPort)
	kubeconfig, received, have := kubeconfigOf(b, daemonToken), new(atomic.Int64), 0
	leader := startController(b, policyFile(b, ""))
	rollOut(b, 1, 0)
	for _, size := range []int{scaleNodes / 10, scaleNodes} {
		inParallel(b, size-have, func(i int) error {
			name := scaleName(have + i)
			if _, err := send(http.MethodPost, nodesPath, node(name, fmt.Sprintf("172.16.%d.%d", (have+i)/250, (have+i)%250+1))); err != nil {
				return err
			}
			return simulateNode(b.Context(), name, kubeconfig, received)
		})
		have = size
		awaitUpdated(b, size)
		b.Run(fmt.Sprint(size, "-nodes"), func(b *testing.B) {
			cpu, bytes, began := apiServerCPU(b), received.Load(), time.Now()
			rollOut(b, uint16(size), size)
			b.ReportMetric(time.Since(began).Seconds(), "s-with-no-soak")
			b.ReportMetric((apiServerCPU(b)-cpu)*1000/float64(size), "api-cpu-ms/node")
			b.ReportMetric(float64(received.Load()-bytes)/1000/float64(size), "kB/node")
			reportMemory(b, "controller", leader.Process)
		})
	}
}

func rollOut(b *testing.B, port uint16, nodes int) {
	labtest.Check(b, applyPolicy(b, closing(port), "soak: 1ms"))
	awaitUpdated(b, nodes)
}

func awaitUpdated(b *testing.B, nodes int) {
	for deadline := time.Now().Add(10 * time.Minute); ; time.Sleep(time.Second) {
		p := policyNow(b)
		if p.Status.Phase == rollout.RolledBack || time.Now().After(deadline) {
			b.Fatalf("the status is %+v", p.Status)
		}
		if p.Status.ObservedGeneration == p.Generation && p.Status.Updated == nodes && (nodes == 0 || p.Status.Phase == rollout.Complete) {
			return
		}
	}
}

// simulateNode runs a daemon's real client, on a connection of its own, and returns once that has its first answer.
// It makes a daemon's reports, and enforces nothing.
func simulateNode(ctx context.Context, name, kubeconfig string, received *atomic.Int64) error {
	wake, answered := members.NewSignal(), members.NewSignal()
	follower, err := rollout.Follow(ctx, policyName, config.Overrides{}, config.NewBlob(nil), kube.Options{
		NodeName: name, Kubeconfig: kubeconfig, Wake: wake, Logger: slog.New(slog.DiscardHandler),
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := control.DialContext(ctx, network, address)
			return countingConn{conn, received}, err
		},
	})
	if err != nil {
		return err
	}
	go func() {
		for tried := ""; wake.Wait(ctx); {
			var in members.Inputs
			if follower.Supply(ctx, &in); in.File == nil {
				continue
			}
			var report rollout.Report
			if in.File.Err == nil {
				report.Revision = rollout.NameOf(in.File.Request.Text)
			}
			if order := follower.Order(); order != nil {
				if report.Trial, report.Progress = order.ID, rollout.Soaked; tried != order.ID {
					tried, report.Progress = order.ID, rollout.Trying
				}
			}
			follower.Report(report)
			answered.Raise()
		}
	}()
	answered.Wait(ctx)
	return nil
}
