package main

import (
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/agent"
	"portguard/internal/server"
)

func (a *app) runCommand() *cobra.Command {
	var options agent.DaemonOptions
	var bootUnit bootUnitFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Enforce the policy, and keep the kernel in step with it",
		Long: `Enforce the policy, and keep the kernel in step with the file, its zone files, the
host and the cluster. A broken file changes nothing: the last good policy stays.
SIGHUP reads the files at once. Stopping the daemon opens no port.`,
		Example: `  sudo portguard run
  sudo portguard run --kubeconfig /etc/portguard/kubeconfig --listen :9789`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reloads := make(chan os.Signal, 1)
			signal.Notify(reloads, syscall.SIGHUP)
			// Losing the reader of the log is no reason to stop repairing.
			signal.Ignore(syscall.SIGPIPE)
			if a.getenv("GOGC") == "" {
				// The daemon is on every node and mostly idle, so memory counts for more than the collector's time.
				debug.SetGCPercent(50)
			}
			unmapStartUpCode()
			if options.Server.Listen == "none" {
				options.Server.Listen = ""
			}
			log, drain := a.logger()
			defer drain()
			slog.SetDefault(log)
			options.Source, options.Reloads, options.Version, options.Logger = a.source(), reloads, versionText(), log
			options.Gaps = a.keepBootUnit(cmd.Context(), bootUnit, log)
			return a.node().Run(cmd.Context(), options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Server.Listen, "listen", server.DefaultListen, "the `ADDR` on which to serve health checks and metrics, or none")
	flags.StringVar(&options.Server.TLSCert, "tls-cert", "", "serve HTTPS with the certificate in this PEM `FILE`")
	flags.StringVar(&options.Server.TLSKey, "tls-key", "", "the PEM `FILE` with the certificate's key")
	flags.StringVar(&options.Server.MetricsClientCA, "metrics-client-ca", "", "serve /metrics only to clients whose certificate the CA in this PEM `FILE` signed")
	flags.BoolVar(&options.Kube.NodeCondition, "node-condition", false, "keep the condition PortguardReady on this Node")
	flags.BoolVar(&options.Kube.Events, "node-events", false, "record each change of readiness as a Kubernetes Event")
	flags.StringVar(&options.Kube.LiftTaint, "lift-taint", "", "take the taint with this `KEY` off this Node once it is guarded")
	flags.DurationVar(&options.SummaryInterval, "summary-interval", time.Minute, "the `TIME` between log lines that sum up dropped packets; 0 for none")
	flags.StringVar(&options.Policy, "policy", "", "follow the NodeGuardPolicy of this `NAME`; the file counts only until the first revision comes")
	addMemberFlags(cmd, &options.Kube)
	addBootUnitFlags(cmd, &bootUnit)
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return a.withClusterFlag(cmd)
}
