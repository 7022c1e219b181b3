// Package plugin is `kubectl portguard`. It runs portguard in the pod on each node, with the caller's own rights.
package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"portguard/internal/console"
	"portguard/internal/fleet"
)

// Name is the file that kubectl looks for.
const Name = "kubectl-portguard"

// app holds what every command shares.
type app struct {
	stdin          io.Reader
	stdout, stderr *console.Printer

	loading   *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	selector  string
	parallel  int
	timeout   time.Duration
}

// Main runs the process's command line, and returns its exit status.
func Main(version string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)
	klog.SetLogger(logr.Discard()) // client-go logs what it also returns

	a := &app{stdin: os.Stdin, stdout: console.NewPrinter(os.Stdout, os.Getenv), stderr: console.NewPrinter(os.Stderr, os.Getenv)}
	root := a.rootCommand()
	root.Version = version
	err := root.ExecuteContext(ctx)
	switch {
	case a.stdout.Err != nil:
		err = fmt.Errorf("write the result: %w", a.stdout.Err)
	case err == nil:
		return 0
	case errors.Is(err, fleet.ErrBad):
		return 1
	}
	a.stderr.Linef("%s %s", a.stderr.Paint(console.Red, "kubectl portguard:"), strings.TrimSpace(err.Error()))
	return 2
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:         Name,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl portguard"},
		Short:       "See every node's firewall at once",
		Long: `See every node's firewall at once. Each command runs portguard in the pod on each node,
or on those that you name or select with -l, with your own rights. It changes nothing.

The exit status is 0 if all is well, 1 if the answer calls for action, and 2 if a node
gave no answer or it could not be done.`,
		Example: `  kubectl portguard scan
  kubectl portguard report -o html > report.html`,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if a.parallel < 1 || a.timeout <= 0 {
				return usageError(cmd, errors.New("--parallel and --timeout must be more than 0"))
			}
			return nil
		},
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetFlagErrorFunc(usageError)

	flags := root.PersistentFlags()
	a.loading = clientcmd.NewDefaultClientConfigLoadingRules()
	flags.StringVar(&a.loading.ExplicitPath, "kubeconfig", "", "the kubeconfig `FILE` to use")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ContextOverrideFlags.Namespace.Description = "the namespace of portguard's pods (default: kube-system, else the context's)"
	names.CurrentContext.Description = "the kubeconfig's context to use"
	clientcmd.BindOverrideFlags(&a.overrides, flags, names)
	flags.VisitAll(hideUnusual)
	flags.StringVarP(&a.selector, "selector", "l", "", "ask only the Nodes whose labels match this `SELECTOR`")
	flags.IntVar(&a.parallel, "parallel", 32, "ask at most `N` nodes at a time")
	flags.DurationVar(&a.timeout, "timeout", 30*time.Second, "the `TIME` that each node has to answer")

	root.AddCommand(a.statusCommand(), a.scanCommand(), a.dropsCommand(), a.suggestCommand(), a.explainCommand(), a.eventsCommand(), a.reportCommand())
	return root
}

// hideUnusual keeps the help short. The flags still work, as they do for kubectl.
func hideUnusual(flag *pflag.Flag) {
	flag.Hidden = !slices.Contains([]string{"kubeconfig", "context", "namespace"}, flag.Name)
}

func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
}
