package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/server"
)

func (a *app) healthRelayCommand() *cobra.Command {
	var options server.Options
	cmd := &cobra.Command{
		Use:   "health-relay",
		Short: "Serve the policy's health checks, and nothing else",
		Long: `Serve each of the policy file's healthChecks as /healthz/NAME, for a load balancer
that may not reach the service itself. It needs no privileges, enforces nothing,
and follows the file, which needs no rules.`,
		Example: "  portguard health-relay --config checks.yaml --listen :9790",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log, drain := a.logger()
			defer drain()
			options.Logger = log
			return relayHealth(cmd.Context(), a.configPath(), options)
		},
	}
	cmd.Flags().StringVar(&options.Listen, "listen", server.DefaultListen, "the `ADDR` on which to serve")
	cmd.Flags().StringVar(&options.TLSCert, "tls-cert", "", "serve HTTPS with the certificate in this PEM `FILE`")
	cmd.Flags().StringVar(&options.TLSKey, "tls-key", "", "the PEM `FILE` with the certificate's key")
	return cmd
}

func relayHealth(ctx context.Context, path string, options server.Options) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	read := members.NewSignal()
	// Half a list of health checks opens nothing, so no writer is waited for.
	file := members.Follow(ctx, read, options.Logger, 0, func(read config.ReadFunc) ([]policy.HealthCheck, error) {
		text, err := read(path)
		if err != nil {
			return nil, fmt.Errorf("%w; name the file with --config", err)
		}
		checks, err := config.ParseHealthChecks(path, text, read)
		if err == nil && len(checks) == 0 {
			err = fmt.Errorf("%s has no healthChecks, so there is nothing to relay: add one", path)
		}
		return checks, err
	})
	if !read.Wait(ctx) {
		return nil
	}
	first := file.Latest()
	if first.Err != nil {
		return first.Err
	}
	relay, err := server.New(options)
	if err != nil {
		return err
	}
	relay.SetHealthChecks(first.Value)
	options.Logger.Info("relaying health checks", "address", relay.Addr(), "checks", len(first.Value))
	go func() {
		for read.Wait(ctx) {
			if latest := file.Latest(); latest.Err != nil {
				options.Logger.Error("the earlier health checks stay in use", "error", latest.Err)
			} else {
				relay.SetHealthChecks(latest.Value)
				options.Logger.Info("read the health checks again", "checks", len(latest.Value))
			}
		}
	}()
	return relay.Serve(ctx)
}
