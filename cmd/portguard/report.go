package main

import (
	"errors"

	"github.com/spf13/cobra"

	"portguard/internal/fleet"
)

func (a *app) reportCommand() *cobra.Command {
	options := fleet.Options{Part: fleet.Whole}
	var format fleet.Format
	cmd := &cobra.Command{
		Use:   "report FILE...",
		Short: "Merge many nodes' snapshots into tables or a web page",
		Long: `Merge the files of "portguard snapshot", and say which nodes are not guarded or not in
sync, which ports are exposed, who is dropped or audited, and what would admit them.
A directory stands for the *.json files under it, and "-" for stdin. It needs no privileges.

The exit status is 1 if a node is not guarded or not in sync, or a private port is exposed,
and 2 if a file was skipped.`,
		Example: `  portguard report snapshots/
  portguard report web-*.json -o html > report.html`,
		RunE: func(cmd *cobra.Command, files []string) error {
			if len(files) == 0 {
				return usageError(cmd, errors.New(`give the snapshots' files, their directory, or "-" for stdin`))
			} else if options.Top < 0 {
				return usageError(cmd, errors.New("--top must be 0 or more"))
			}
			merger := fleet.NewMerger()
			merger.AddFiles(files, cmd.InOrStdin())
			err := merger.Report(options).Write(a.stdout, &format)
			if errors.Is(err, fleet.ErrBad) {
				return errNo
			}
			return err
		},
	}
	cmd.Flags().IntVar(&options.Top, "top", fleet.DefaultTop, "show each rule's `N` busiest sources; 0 shows all")
	format.AddFlag(cmd, fleet.Wide, fleet.JSON, fleet.YAML, fleet.HTML)
	return cmd
}
