package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func (a *app) manCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "man DIR",
		Short:   "Write the manual page, portguard.8, into a directory",
		Example: "  portguard man /usr/local/share/man/man8",
		Hidden:  true,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o755); err != nil {
				return err
			}
			return os.WriteFile(filepath.Join(args[0], "portguard.8"), []byte(manPage(cmd.Root())), 0o644)
		},
	}
}

// manPage puts every command's help on one page, where cobra's generator writes a page for each.
func manPage(root *cobra.Command) string {
	page := fmt.Sprintf(".TH PORTGUARD 8 \"\" \"portguard %s\" \"System Administration\"\n", roff(versionText())) +
		".SH NAME\nportguard \\- " + roff(root.Short) + "\n" +
		".SH SYNOPSIS\n.B portguard\n.I command\n.RI [ flags ]\n" +
		".SH DESCRIPTION\n" + manHelp(root) +
		".SH COMMANDS\n"
	for _, cmd := range root.Commands() {
		if cmd.IsAvailableCommand() {
			page += ".SS " + roff(cmd.Use) + "\n" + manHelp(cmd)
		}
	}
	return page + ".SH FILES\n" +
		".TP\n.I " + defaultConfig + "\nThe policy.\n" +
		".TP\n.I " + defaultStateDir + "\nThe last good policy, which is enforced at boot.\n"
}

func manHelp(cmd *cobra.Command) string {
	var text strings.Builder
	text.WriteString(strings.ReplaceAll(roff(cmp.Or(cmd.Long, cmd.Short+".")), "\n\n", "\n.PP\n") + "\n")
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden || variableOf(flag) == "" {
			return
		}
		value, usage := pflag.UnquoteUsage(flag)
		fmt.Fprintf(&text, ".TP\n\\fB%s\\fR \\fI%s\\fR\n%s\n", roff("--"+flag.Name), value, roff(usage))
	})
	text.WriteString(".PP\n.nf\n" + roff(cmd.Example) + "\n.fi\n")
	return text.String()
}

// roff escapes text for a manual page.
func roff(text string) string {
	return strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, "\n.", "\n\\&.").Replace(text)
}
