package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"portguard/internal/console"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
	"portguard/internal/wording"
)

const (
	defaultConfig   = "/etc/portguard/config.yaml"
	defaultStateDir = state.DefaultRoot
	defaultBPFFS    = "/sys/fs/bpf"
)

// app holds what every command shares: the streams and the global flags.
type app struct {
	stdout, stderr *console.Printer
	getenv         func(string) string

	// config is empty unless a flag or a variable names a file; see configPath.
	config          string
	relativeTo      string
	cluster         []string
	overrides       config.Overrides
	stateDir, bpffs string
	output          outputFormat
	// fromVariable holds the names of the flags that a variable set.
	fromVariable map[string]bool
}

// optionalCommands holds those that a build can leave out.
var optionalCommands []func(*app) *cobra.Command

func (a *app) commands() []*cobra.Command {
	return []*cobra.Command{
		a.applyCommand(),
		a.confirmCommand(),
		a.rollbackCommand(),
		a.timerCommand(),
		a.runCommand(),
		a.restoreCommand(),
		a.removeCommand(),
		a.banCommand(),
		a.unbanCommand(),
		a.bansCommand(),
		a.statusCommand(),
		a.checkCommand(),
		a.explainCommand(),
		a.eventsCommand(),
		a.dropsCommand(),
		a.scanCommand(),
		a.initCommand(),
		a.suggestCommand(),
		a.planCommand(),
		a.probeCommand(),
		a.snapshotCommand(),
		a.reportCommand(),
		a.profilesCommand(),
		a.healthRelayCommand(),
		a.demoCommand(),
		a.uninstallCommand(),
		a.bootUnitCommand(),
		a.versionCommand(),
		a.completionCommand(),
		a.manCommand(),
	}
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "portguard",
		Short: "Close a node's private ports to outsiders",
		Long: `Portguard closes a node's private ports to outsiders, with an eBPF fast path and
an nftables fallback. Enforcement lives in the kernel and outlasts the process.

Each flag has a variable: --state-dir is PORTGUARD_STATE_DIR, and so on.
The exit status is 0 for yes or done, 1 for no, and 2 when it could not be done.`,
		Example: `  sudo portguard apply --cluster 10.0.0.0/16
  sudo portguard status`,
		Version:           versionText(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return a.readVariables(cmd.Flags()) },
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetVersionTemplate("portguard {{.Version}}\n")
	root.SetFlagErrorFunc(usageError)

	flags := root.PersistentFlags()
	flags.StringVar(&a.config, "config", "", "the policy `FILE` (default "+defaultConfig+")")
	flags.Var(choice[policy.Mode]{&a.overrides.Mode, config.ParseMode}, "mode", "override the file's `MODE`: enforce, audit or disabled")
	flags.Var(choice[policy.FastPath]{&a.overrides.FastPath, config.ParseFastPath}, "fast-path", "override the file's fast path `HOOK`: tc, xdp or none")
	flags.Var(choice[policy.Fallback]{&a.overrides.Fallback, config.ParseFallback}, "fallback", "override the file's fallback `LAYER`: nftables or none")
	flags.StringVar(&a.stateDir, "state-dir", defaultStateDir, "the `DIR` where the last good policy is saved")
	flags.StringVar(&a.bpffs, "bpffs", defaultBPFFS, "the `DIR` where the BPF filesystem is mounted")
	completeWith(root, "mode", "enforce", "audit", "disabled")
	completeWith(root, "fast-path", "tc", "xdp", "none")
	completeWith(root, "fallback", "nftables", "none")

	root.AddCommand(a.commands()...)
	for _, command := range optionalCommands {
		root.AddCommand(command(a))
	}
	root.InitDefaultHelpCmd()
	if help, _, err := root.Find([]string{"help"}); err == nil {
		help.Example = "  portguard help apply"
		// By itself, cobra reports an unknown topic and then succeeds.
		help.Args = func(_ *cobra.Command, topic []string) error {
			_, _, err := root.Find(topic)
			return err
		}
	}
	return root
}

// configPath returns the policy file that the command line names, or the usual one.
func (a *app) configPath() string {
	if a.config == "" {
		return defaultConfig
	}
	return a.config
}

// readVariables gives each flag that the command line leaves out the value of its variable.
func (a *app) readVariables(flags *pflag.FlagSet) error {
	var errs []error
	a.fromVariable = map[string]bool{}
	flags.VisitAll(func(flag *pflag.Flag) {
		name := variableOf(flag)
		if value := a.getenv(name); name != "" && value != "" && !flag.Changed {
			a.fromVariable[flag.Name] = true
			if err := flags.Set(flag.Name, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", name, err))
			}
		}
	})
	return errors.Join(errs...)
}

// variableOf names a flag's variable. The flags that cobra adds have none.
func variableOf(flag *pflag.Flag) string {
	if _, builtIn := flag.Annotations[cobra.FlagSetByCobraAnnotation]; builtIn {
		return ""
	}
	return "PORTGUARD_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
}

// completeWith tells the shell which values a flag takes.
func completeWith(cmd *cobra.Command, flag string, values ...string) {
	// This fails only for a flag that does not exist, and then only completion suffers.
	_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}

// usageError adds the way to a command's help to an error in its command line.
func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
}

// noArguments is for a command that takes only flags.
func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usageError(cmd, fmt.Errorf("%s takes only flags, not %q", cmd.Name(), args[0]))
	}
	return nil
}

// reportError prints why a command failed. A policy's mistakes start their lines, where editors look for them.
func (a *app) reportError(err error) {
	if problems, ok := errors.AsType[policy.Problems](err); ok && err.Error() == problems.Error() {
		a.stderr.Linef("%s", problems)
		err = fmt.Errorf("the policy has %s; nothing was changed", wording.Plural(len(problems), "mistake"))
	}
	a.stderr.Linef("%s %s", a.stderr.Paint(console.Red, "portguard:"), strings.TrimSpace(err.Error()))
}
