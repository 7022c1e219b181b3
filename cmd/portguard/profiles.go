package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/console"
	"portguard/internal/policy/config"
)

type profileResult struct {
	Name    string       `json:"name"`
	Summary string       `json:"summary"`
	Rules   []ruleResult `json:"rules"`
}

func (a *app) profilesCommand() *cobra.Command {
	var asFile bool
	cmd := &cobra.Command{
		Use:   "profiles [NAME]",
		Short: "List the built-in profiles, or show one's rules",
		Example: `  portguard profiles
  portguard profiles kubernetes --yaml`,
		Args: cobra.MaximumNArgs(1),
		ValidArgsFunction: func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return profileNames(), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 1:
				return a.showProfile(args[0], asFile)
			case asFile:
				return usageError(cmd, errors.New("--yaml needs the name of a profile"))
			}
			return a.listProfiles()
		},
	}
	cmd.Flags().BoolVar(&asFile, "yaml", false, "print the profile's own text")
	return a.withOutputFlag(cmd)
}

func profileNames() []string {
	var names []string
	for _, profile := range config.Profiles() {
		names = append(names, profile.Name)
	}
	return names
}

func (a *app) listProfiles() error {
	var results []profileResult
	t := console.NewTable("PROFILE", "RULES", "SUMMARY")
	for _, profile := range config.Profiles() {
		results = append(results, profileResult{profile.Name, profile.Summary, ruleResults(profile.Rules)})
		t.Add(profile.Name, len(profile.Rules), profile.Summary)
	}
	return a.show(results, func() { a.stdout.Table(t) })
}

func (a *app) showProfile(name string, asFile bool) error {
	i := slices.Index(profileNames(), strings.ToLower(name))
	if i < 0 {
		return fmt.Errorf("there is no profile %q; choose from %s", name, strings.Join(profileNames(), ", "))
	}
	profile := config.Profiles()[i]
	if asFile {
		_, err := a.stdout.Write(profile.Text)
		return err
	}
	result := profileResult{profile.Name, profile.Summary, ruleResults(profile.Rules)}
	return a.show(result, func() { a.printRules(result.Rules, longestList) })
}
