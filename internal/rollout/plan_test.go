package rollout

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"portguard/internal/members/kube"
)

// cluster plays the API and the daemons against the plan.
type cluster struct {
	plan
	// waves holds the nodes whose trials began together.
	waves []string
	// silent nodes report nothing, and deaf ones do not answer at their kubelets while on trial.
	silent, deaf []string
}

// newCluster has kept one revision. Names that begin with c are of the control plane.
func newCluster(t *testing.T, canary, maxParallel string, names ...string) *cluster {
	c := &cluster{plan: plan{Policy: &Policy{}, now: time.Now()}}
	c.Name, c.Spec.Rollout = "p", Pace{Canary: intstr.FromInt(1), MaxParallel: intstr.Parse(maxParallel), Soak: metav1.Duration{Duration: time.Minute}}
	c.kubeletsAnswer = func(members []member) (answers []bool) {
		for _, m := range members {
			answers = append(answers, m.Status.Trial == "" || !slices.Contains(c.deaf, m.Name))
		}
		return answers
	}
	for _, name := range names {
		node := &kube.Node{Ready: true, ControlPlane: name[0] == 'c', Labels: labels.Set{"name": name}}
		c.members = append(c.members, member{State: &State{ObjectMeta: metav1.ObjectMeta{Name: name}}, node: node})
	}
	c.edit(1)
	c.finish(t, Complete, "")
	c.waves, c.Spec.Rollout.Canary = nil, intstr.Parse(canary)
	return c
}

func (c *cluster) edit(port int) {
	c.Generation++
	c.Spec.Policy.Raw = fmt.Appendf(nil, `{"version": 1, "rules": [{"name": "a", "ports": [%d], "allow": []}]}`, port)
}

func (c *cluster) step() {
	status, assignments := c.next()
	c.Status, c.now = status, c.now.Add(10*time.Second)
	var wave []string
	for _, m := range c.members {
		if assignment, changed := assignments[m.Name]; changed {
			if m.Spec = assignment; assignment.Trial != nil && assignment.Revision != assignment.Trial.Revision {
				wave = append(wave, m.Name)
			}
		}
		switch trial := m.Spec.Trial; {
		case slices.Contains(c.silent, m.Name):
		case trial == nil || trial.Revision == m.Spec.Revision:
			m.Status = Report{Revision: m.Spec.Revision}
		case m.Status.Trial != trial.ID:
			m.Status.Trial, m.Status.Progress = trial.ID, Trying
		case m.Status.Progress == Trying:
			m.Status.Progress = Soaked
		}
	}
	if wave != nil {
		c.waves = append(c.waves, strings.Join(wave, "+"))
	}
}

// finish also checks that every node that reports ends on the last good revision.
func (c *cluster) finish(t *testing.T, phase Phase, message string) {
	t.Helper()
	for range 100 {
		c.step()
	}
	if c.Status.Phase != phase || !strings.Contains(c.Status.Conditions[0].Message, message) {
		t.Fatalf("want %s and %q, got %+v", phase, message, c.Status)
	}
	for _, m := range c.members {
		if m.Spec.Trial != nil || m.Spec.Revision != c.Status.LastGood.Name {
			t.Fatalf("%s is left with %+v", m.Name, m.Spec)
		}
	}
}

var names = []string{"c1", "c2", "w1", "w2", "w3", "w4", "w5", "w6"}

func TestTheOrderOfWaves(t *testing.T) {
	for _, test := range []struct {
		canary, maxParallel string
		nodes               []string
		want                string
	}{
		{"1", "2", names, "w1 w2+w3 c1 c2 w4+w5 w6"},
		{"25%", "100%", names, "w1+w2 w3+w4+w5+w6 c1 c2"},
		{"3", "2", names, "w1+w2 w3 w4+w5 c1 c2 w6"},
		{"name in (w4,w6,c1)", "3", names, "w4+w6 w1+w2+w3 c1 c2 w5"},
		{"1", "10%", names[:2], "c1 c2"},
		{"5", "1", names[1:3], "w1 c2"},
	} {
		c := newCluster(t, test.canary, test.maxParallel, test.nodes...)
		c.edit(2)
		if c.finish(t, Complete, ""); strings.Join(c.waves, " ") != test.want {
			t.Errorf("%+v: got %v", test, c.waves)
		}
	}
}

func TestOneFailureTakesTheRevisionBack(t *testing.T) {
	for message, harm := range map[string]func(*cluster, member){
		"w3 no longer answers":       func(c *cluster, m member) { c.deaf = []string{m.Name} },
		"w3 no longer reports":       func(c *cluster, m member) { c.silent = []string{m.Name} },
		"w3 did not begin its trial": func(c *cluster, m member) { c.silent, m.Status.Trial = []string{m.Name}, "" },
		"w3 is no longer Ready":      func(_ *cluster, m member) { m.node.Ready = false },
		"w3 was deleted":             func(c *cluster, _ member) { c.members[4].node = nil },
		"w3 says no":                 func(_ *cluster, m member) { m.Status.Progress, m.Status.Message = Failed, "says no" },
	} {
		c := newCluster(t, "1", "2", names...)
		good := c.Status.LastGood
		for c.edit(2); len(c.waves) < 2; {
			c.step()
		}
		harm(c, c.members[4])
		if c.finish(t, RolledBack, message); c.Status.LastGood != good || len(c.waves) != 2 {
			t.Errorf("%s: the waves were %v, and the status is %+v", message, c.waves, c.Status)
		}
	}
}

func TestTheControllersOwnNodeIsNotBelievedUntilAnotherHasPassed(t *testing.T) {
	for host, want := range map[int]Phase{0: RolledBack, 1: Complete} {
		c := newCluster(t, "1", "1", "w1", "w2", "c1")
		c.members[host].hostsController = true
		for c.edit(2); len(c.waves) <= host; {
			c.step()
		}
		c.members[host].Status.ClosesKubelet = true
		if c.finish(t, want, ""); want == RolledBack && len(c.waves) != 1 {
			t.Errorf("the waves were %v", c.waves)
		}
	}
}

func TestANodeThatIsDownGetsTheRevisionOnceItIsGood(t *testing.T) {
	c := newCluster(t, "1", "100%", names[2:5]...)
	c.members[0].node.Ready, c.silent = false, []string{"w1"}
	c.edit(2)
	if c.finish(t, Complete, ""); fmt.Sprint(c.waves) != "[w2 w3]" || c.Status.Updated != 2 || c.Status.Conditions[0].Status != metav1.ConditionTrue {
		t.Errorf("the waves were %v, and the status is %+v", c.waves, c.Status)
	}
	c.members[0].node.Ready = true
	c.finish(t, Complete, "w1")
}

func TestACanaryThatMatchesNothingStopsTheRollout(t *testing.T) {
	c := newCluster(t, "name=typo", "2", names...)
	c.edit(2)
	if c.finish(t, RolledBack, "matches no worker"); c.waves != nil {
		t.Errorf("the waves were %v", c.waves)
	}
}

func TestEditsAtAnyMomentKeepToThePace(t *testing.T) {
	for seed := range uint64(30) {
		random, c := rand.New(rand.NewPCG(seed, 0)), newCluster(t, "1", "2", names...)
		for range 80 {
			if random.IntN(12) == 0 {
				c.edit(random.IntN(4)) // Port 0 is a mistake.
			}
			c.step()
			trying := those(c.members, func(m member) bool { return m.Spec.Trial != nil && m.Spec.Trial.Revision != m.Spec.Revision })
			if len(trying) > 2 || len(trying) > 1 && slices.ContainsFunc(trying, func(m member) bool { return m.node.ControlPlane }) {
				t.Fatalf("seed %d: too many trials at once, after %v", seed, c.waves)
			}
		}
		c.edit(5)
		c.finish(t, Complete, "")
	}
}
