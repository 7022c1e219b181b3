package fleet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"portguard/internal/console"
	"portguard/internal/wording"
)

// The formats. Wide is Tables with every node named.
const (
	Tables = "table"
	Wide   = "wide"
	JSON   = "json"
	YAML   = "yaml"
	HTML   = "html"
)

// Format is the value of -o.
type Format struct {
	Name    string
	choices []string
}

// AddFlag gives a command its -o, which takes Tables or one of the others.
func (f *Format) AddFlag(cmd *cobra.Command, others ...string) {
	f.Name, f.choices = Tables, append([]string{Tables}, others...)
	cmd.Flags().VarP(f, "output", "o", "the `FORMAT` of the result: "+wording.Enumerate(f.choices, "or"))
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(f.choices, cobra.ShellCompDirectiveNoFileComp))
}

// Type implements pflag.Value.
func (f *Format) Type() string   { return "string" }
func (f *Format) String() string { return f.Name }

// Set implements pflag.Value.
func (f *Format) Set(text string) error {
	if f.Name = strings.ToLower(text); f.Name == "text" {
		f.Name = Tables
	}
	if !slices.Contains(f.choices, f.Name) {
		return fmt.Errorf("use %s", wording.Enumerate(f.choices, "or"))
	}
	return nil
}

// Show writes a result as JSON or YAML if that is the format, and otherwise calls forPeople.
func (f *Format) Show(out io.Writer, result any, forPeople func()) error {
	switch f.Name {
	case JSON:
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		encoder.SetIndent("", "  ")
		return encoder.Encode(result)
	case YAML:
		text, err := yaml.Marshal(result)
		if err == nil {
			_, err = out.Write(text)
		}
		return err
	}
	forPeople()
	return nil
}

// Nodes names a set of nodes in a table's cell.
func (f *Format) Nodes(nodes []string, total int) string {
	const named = 2
	switch {
	case f.Name == Wide || len(nodes) <= named+1:
		return strings.Join(nodes, ", ")
	case len(nodes) == total:
		return fmt.Sprintf("all %d", total)
	}
	return wording.Abridge(nodes, len(nodes), named, "")
}

// ErrBad is returned by a command that has printed a whole answer, which calls for action.
var ErrBad = errors.New("the answer is no")

// Write writes the report. It then returns what is Incomplete, or ErrBad, or nil.
func (r *Report) Write(out *console.Printer, format *Format) (err error) {
	if format.Name == HTML {
		err = r.writePage(out)
	} else {
		err = format.Show(out, r, func() { tables{r, out, format}.print() })
	}
	if err = cmp.Or(err, r.Incomplete()); err == nil && r.bad() {
		return ErrBad
	}
	return err
}
