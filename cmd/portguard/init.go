package main

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/wording"
)

type initResult struct {
	// File is empty if none was written.
	File string `json:"file"`
	*advise.Draft
	Text  string   `json:"text"`
	Notes []string `json:"notes"`
}

func (a *app) initCommand() *cobra.Command {
	var toStdout, overwrite, defaultDrop bool
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a first policy for this host, in audit mode",
		Long: `Write a commented policy for this host: profiles from what is listening, and zones
proposed from its subnets and routes. It is in audit mode, and it is not applied.

With --default-drop it has a rule for each listener and published port, and closes the rest.
SSH stays open to anyone.`,
		Example: `  sudo portguard init
  sudo portguard init --default-drop
  portguard init --stdout`,
		Args: noArguments,
		RunE: func(*cobra.Command, []string) error {
			result, err := a.draftPolicy(defaultDrop)
			if err != nil {
				return err
			}
			a.warnEach(result.Notes)
			if toStdout {
				return a.show(result, func() { _, _ = fmt.Fprint(a.stdout, result.Text) })
			}
			result.File = a.configPath()
			if err := writePolicy(result.File, result.Text, overwrite); err != nil {
				return err
			}
			return a.show(result, func() { a.printInit(result) })
		},
	}
	cmd.Flags().BoolVar(&toStdout, "stdout", false, "print the policy, and write no file")
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "replace the file if it exists")
	cmd.Flags().BoolVar(&defaultDrop, "default-drop", false, "close every port that is not listening now")
	return a.withOutputFlag(cmd)
}

func (a *app) draftPolicy(defaultDrop bool) (*initResult, error) {
	snapshot, err := host.Read()
	if err != nil {
		return nil, err
	}
	routes, err := host.Routes()
	if err != nil {
		return nil, err
	}
	h, notes, err := advise.ReadHost(snapshot)
	if err != nil {
		return nil, err
	}
	if h.SSHPorts, err = inventory.SSHPorts(snapshot, a.getenv("SSH_CONNECTION")); err != nil {
		return nil, err
	}
	draft := advise.NewDraft(h, routes, defaultDrop)
	return &initResult{Draft: draft, Text: string(draft.Text()), Notes: orEmpty(notes)}, nil
}

func writePolicy(path, text string, overwrite bool) error {
	err := advise.WriteDraft(path, []byte(text), overwrite)
	switch {
	case errors.Is(err, fs.ErrExist):
		return fmt.Errorf("%s exists and was left alone; see the proposal with --stdout, name another file with --config, or use --overwrite", path)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run as root, name another file with --config, or use --stdout", err)
	case err != nil:
		return fmt.Errorf("write the policy: %w; name another file with --config, or use --stdout", err)
	}
	return nil
}

func (a *app) printInit(result *initResult) {
	a.stdout.Linef("Wrote %s, in audit mode.\n", result.File)
	t := console.NewTable("KIND", "PROPOSED", "WHY")
	add := func(kind string, items []advise.Item) {
		for _, item := range items {
			t.Add(kind, item.Value, item.Reason)
		}
	}
	add("zone "+result.NodesZone.Name, result.Nodes)
	add("zone "+result.PodsZone.Name, result.Pods)
	add("profile", result.Profiles)
	for _, rule := range result.Rules {
		t.Add("rule", fmt.Sprintf("%s: %s for %s", rule.Name, wording.Abridge(rule.Ports, len(rule.Ports), 3, ""),
			wording.Abridge(rule.Allow, len(rule.Allow), 3, "localhost")), rule.Reason)
	}
	if result.Default != "" {
		t.Add("default", result.Default, "all that no rule names")
	}
	a.stdout.Table(t)
	next, why := "portguard apply", ""
	if result.Default != "" {
		next, why = "portguard run", "\nThat is the daemon, which the package's service starts too. Only it records ports for `portguard suggest`."
	}
	if a.config != "" {
		next += " --config " + a.config
	}
	a.stdout.Linef("\nCheck the zones and rules in the file, then start auditing with `%s`.%s", next, why)
}
