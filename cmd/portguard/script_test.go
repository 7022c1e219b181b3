package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
	"portguard/internal/state"
)

const nobody = 65534

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"portguard": main, "portguard-unprivileged": mainUnprivileged})
}

func mainUnprivileged() {
	if os.Geteuid() == 0 {
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)); err != nil {
			panic(err)
		}
	}
	main()
}

// TestScripts runs commands that change nothing.
func TestScripts(t *testing.T) {
	runScripts(t, "testdata/script", func(*testscript.Env) error { return nil })
}

// TestKernelScripts gives each script a network namespace with an eth0, and a bpffs.
func TestKernelScripts(t *testing.T) {
	labtest.NeedRoot(t)
	runScripts(t, "testdata/kernel", func(env *testscript.Env) error {
		topology, err := lab.NewTopology()
		if err != nil {
			return err
		}
		env.Defer(func() { _ = topology.Close() })
		bpffs, err := lab.MountBPFFS()
		if err != nil {
			return err
		}
		env.Defer(func() { _ = bpffs.Close() })
		env.Setenv("PORTGUARD_BPFFS", bpffs.Path)
		env.Values[namespaceKey{}] = topology.Node.Namespace
		return nil
	})
}

type namespaceKey struct{}

func runScripts(t *testing.T, dir string, setup func(*testscript.Env) error) {
	testscript.Run(t, testscript.Params{
		Dir: dir,
		// Only `exits` enters the script's namespace.
		RequireExplicitExec: true,
		Cmds:                map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "saves-with-members": savesWithMembers},
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, labtest.RaceOptions)
			env.Setenv("PORTGUARD_STATE_DIR", filepath.Join(env.WorkDir, "state"))
			return errors.Join(os.Chmod(filepath.Dir(env.WorkDir), 0o755), os.Chmod(env.WorkDir, 0o755), setup(env))
		},
	})
}

// savesWithMembers is the script command `saves-with-members FILE`. It leaves the state of a daemon that has heard from the API.
func savesWithMembers(ts *testscript.TestScript, _ bool, args []string) {
	request, err := config.Source{Path: ts.MkAbs(args[0])}.Read()
	ts.Check(err)
	revision, err := state.Resolve(request, policytest.KnownCluster())
	ts.Check(err)
	store := &state.Store{Dir: ts.Getenv("PORTGUARD_STATE_DIR")}
	ts.Check(os.MkdirAll(store.Dir, 0o700))
	ts.Check(store.Save(state.State{Good: revision}))
}

// exits is the script command `exits STATUS PROGRAM ARGS...`. Outside a namespace it allows no privileges.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	want, err := strconv.Atoi(args[0])
	ts.Check(err)
	run := func() error { return ts.Exec("portguard-unprivileged", args[2:]...) }
	if ns, ok := ts.Value(namespaceKey{}).(*lab.Namespace); ok {
		run = func() error { return ns.Do(func() error { return ts.Exec(args[1], args[2:]...) }) }
	}
	got := 0
	if err := run(); err != nil {
		exit, ok := errors.AsType[*exec.ExitError](err)
		if !ok {
			ts.Check(err)
		}
		got = exit.ExitCode()
	}
	if got != want {
		ts.Fatalf("exit status %d, want %d", got, want)
	}
}
