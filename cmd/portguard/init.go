package main

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/host"
	"portguard/internal/inventory"
)

type initResult struct {
	// File is empty if none was written.
	File string `json:"file"`
	*advise.Draft
	Text  string   `json:"text"`
	Notes []string `json:"notes"`
}

func (a *app) initCommand() *cobra.Command {
	var toStdout, overwrite bool
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a first policy for this host, in audit mode",
		Long: `Write a commented policy for this host: profiles from what is listening, and zones
proposed from its subnets and routes. It is in audit mode, and it is not applied.`,
		Example: `  sudo portguard init
  portguard init --stdout`,
		Args: noArguments,
		RunE: func(*cobra.Command, []string) error {
			result, err := draftPolicy()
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
	return a.withOutputFlag(cmd)
}

func draftPolicy() (*initResult, error) {
	snapshot, err := host.Read()
	if err != nil {
		return nil, err
	}
	routes, err := host.Routes()
	if err != nil {
		return nil, err
	}
	listeners, notes, err := inventory.Listeners(snapshot)
	if err != nil {
		return nil, err
	}
	draft := advise.NewDraft(snapshot, routes, listeners)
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
	a.stdout.linef("Wrote %s, in audit mode.\n", result.File)
	t := newTable("KIND", "PROPOSED", "WHY")
	add := func(kind string, items []advise.Item) {
		for _, item := range items {
			t.add(kind, item.Value, item.Reason)
		}
	}
	add("zone nodes", result.Nodes)
	add("zone pods", result.Pods)
	add("profile", result.Profiles)
	for _, rule := range result.Rules {
		t.add("rule", rule.Name, rule.Ports[0]+" is listening")
	}
	a.stdout.table(t)
	next := "portguard apply"
	if a.config != "" {
		next += " --config " + a.config
	}
	a.stdout.linef("\nCheck the zones in the file, then start auditing with `%s`.", next)
}
