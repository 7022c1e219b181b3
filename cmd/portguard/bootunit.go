package main

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"portguard/internal/bootunit"
	"portguard/internal/loader"
	"portguard/internal/state"
)

// bootUnitCommand is hidden because only the units that the DaemonSet's pod installs run it.
func (a *app) bootUnitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "boot-unit",
		Short:   "Guard a Kubernetes node from boot until its pod runs",
		Example: "  sudo portguard boot-unit restore",
		Hidden:  true,
	}
	cmd.AddCommand(&cobra.Command{
		Use:     "restore",
		Short:   "Restore the saved policy, unless no pod has run for 7 days of uptime",
		Example: "  sudo portguard boot-unit restore",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, args []string) error {
			if bootunit.Abandoned(a.stateDir) {
				a.stderr.Warnf("nothing is restored, so the ports are OPEN: no portguard pod has run on this node for %d days of uptime, "+
					"and the saved members are stale", int(bootunit.MaxAbsence.Hours()/24))
			} else if err := a.restoreCommand().RunE(cmd, args); err != nil {
				return err
			}
			return bootunit.Count(a.stateDir, state.Now())
		},
	}, &cobra.Command{
		Use:     "count",
		Short:   "Add to the uptime for which no pod has run",
		Example: "  sudo portguard boot-unit count",
		Args:    noArguments,
		RunE:    func(*cobra.Command, []string) error { return bootunit.Count(a.stateDir, state.Now()) },
	})
	return cmd
}

// bootUnitFlags are hidden because they suit only the chart's pod, which has the host's /etc and /run/systemd under /host.
type bootUnitFlags struct {
	// setting is empty outside that pod.
	setting string
	host    bootunit.Paths
}

func addBootUnitFlags(cmd *cobra.Command, f *bootUnitFlags) {
	flags := cmd.Flags()
	flags.Var(choice[string]{&f.setting, parseOnOff}, "boot-unit", "the `SETTING` of the node's boot unit: on or off")
	flags.StringVar(&f.host.StateDir, "host-state-dir", defaultStateDir, "the state `DIR` as the node names it")
	flags.StringVar(&f.host.BPFFS, "host-bpffs", defaultBPFFS, "the BPF filesystem's `DIR` as the node names it")
	for _, name := range []string{"boot-unit", "host-state-dir", "host-bpffs"} {
		flags.Lookup(name).Hidden = true
	}
}

func parseOnOff(text string) (string, error) {
	if text != "on" && text != "off" {
		return "", fmt.Errorf("%q is neither on nor off", text)
	}
	return text, nil
}

func (a *app) bootUnitNode(f bootUnitFlags) bootunit.Node {
	return bootunit.Node{Root: "/host", StateDir: a.stateDir, Host: f.host}
}

// keepBootUnit installs or disarms the unit in the background, and returns the way to its gaps.
func (a *app) keepBootUnit(ctx context.Context, f bootUnitFlags, log *slog.Logger) func() []loader.Gap {
	keeper := &bootunit.Keeper{Node: a.bootUnitNode(f)}
	switch f.setting {
	case "on":
		go keeper.Run(ctx, log)
	case "off":
		if err := keeper.Disarm(); err != nil {
			log.Warn("the boot unit cannot be switched off", "reason", err)
		}
	}
	return keeper.Gaps
}

func (a *app) removeBootUnit(ctx context.Context, f bootUnitFlags) error {
	if f.setting == "" {
		return nil
	}
	return a.bootUnitNode(f).Remove(ctx)
}
