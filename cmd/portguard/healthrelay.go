package main

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"portguard/internal/filewatch"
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
			options.Logger = a.logger()
			return relayHealth(cmd.Context(), a.configPath(), options)
		},
	}
	cmd.Flags().StringVar(&options.Listen, "listen", server.DefaultListen, "the `ADDR` on which to serve")
	cmd.Flags().StringVar(&options.TLSCert, "tls-cert", "", "serve HTTPS with the certificate in this PEM `FILE`")
	cmd.Flags().StringVar(&options.TLSKey, "tls-key", "", "the PEM `FILE` with the certificate's key")
	return cmd
}

type checksFollower = filewatch.Follower[[]policy.HealthCheck]

func relayHealth(ctx context.Context, path string, options server.Options) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	file := filewatch.Follow(ctx, options.Logger, config.ReadFile, func(read filewatch.ReadFunc) ([]policy.HealthCheck, error) {
		text, err := read(path)
		if err != nil {
			return nil, fmt.Errorf("%w; name the file with --config", err)
		}
		checks, err := config.ParseHealthChecks(path, text)
		if err == nil && len(checks) == 0 {
			err = fmt.Errorf("%s has no healthChecks, so there is nothing to relay: add one", path)
		}
		return checks, err
	})
	var first filewatch.Result[[]policy.HealthCheck]
	select {
	case first = <-file.Results():
	case <-ctx.Done():
		return nil
	}
	if first.Err != nil {
		return first.Err
	}
	server, err := server.New(options)
	if err != nil {
		return err
	}
	server.SetHealthChecks(first.Value)
	options.Logger.Info("relaying health checks", "address", server.Addr(), "checks", len(first.Value))
	go followHealthChecks(ctx, file, server, options.Logger)
	return server.Serve(ctx)
}

func followHealthChecks(ctx context.Context, file *checksFollower, server *server.Server, log *slog.Logger) {
	for {
		select {
		case <-ctx.Done():
			return
		case result := <-file.Results():
			if result.Err != nil {
				log.Error("the earlier health checks stay in use", "error", result.Err)
				continue
			}
			server.SetHealthChecks(result.Value)
			log.Info("read the health checks again", "checks", len(result.Value))
		}
	}
}
