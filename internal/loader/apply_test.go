package loader_test

import (
	"testing"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

func TestFollowingIPVSIsNoReloadAndNoRepair(t *testing.T) {
	node, bpffs := labtest.Topology(t).Node, labtest.BPFFS(t)
	guard := labtest.Keep(t, func() (*loader.Guard, error) {
		return lab.Get(node.Namespace, func() (*loader.Guard, error) { return loader.New(bpffs) })
	})
	rs, err := compile(policyText("fastPath: tc", 1000))
	labtest.Check(t, err)
	before, err := lab.Get(node.Namespace, host.Read)
	labtest.Check(t, err)
	after := *before
	after.Forwarded = []host.Service{{Addr: node.V4, Protocol: policy.UDP, Port: keptPort}}

	if result, err := guard.Apply(rs, before); err != nil || !result.Reloaded {
		t.Fatalf("the first load gave %+v, %v", result, err)
	}
	if result, err := guard.Apply(rs, &after); err != nil || result.Reloaded || len(result.Repairs) > 0 {
		t.Errorf("a new service gave %+v, %v", result, err)
	}
	if status, err := guard.Status(rs, &after); err != nil || !status.Enforcing {
		t.Errorf("it was not followed: %+v, %v", status, err)
	}
}
