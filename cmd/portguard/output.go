package main

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/spf13/cobra"
)

// outputFormat is the value of -o.
type outputFormat struct{ json bool }

func (f *outputFormat) Type() string { return "string" }

func (f *outputFormat) String() string {
	if f.json {
		return "json"
	}
	return "table"
}

func (f *outputFormat) Set(text string) error {
	switch strings.ToLower(text) {
	case "json":
		f.json = true
	case "table", "text":
		f.json = false
	default:
		return errors.New("use table or json")
	}
	return nil
}

// withOutputFlag gives a reading command its -o flag.
func (a *app) withOutputFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().VarP(&a.output, "output", "o", "the `FORMAT` of the result: table or json")
	completeWith(cmd, "output", "table", "json")
	return cmd
}

// show prints a result: as JSON if -o asks for that, and otherwise by calling forPeople.
func (a *app) show(result any, forPeople func()) error {
	if !a.output.json {
		forPeople()
		return nil
	}
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(result)
}

// orEmpty keeps a list from being null in JSON.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
