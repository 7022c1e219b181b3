package main

import (
	"bytes"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"portguard/internal/lab/labtest"
)

func noVariables(string) string { return "" }

func visibleCommands() []*cobra.Command {
	a := &app{stdout: newPrinter(io.Discard, noVariables), stderr: newPrinter(io.Discard, noVariables)}
	commands := []*cobra.Command{a.rootCommand()}
	for _, cmd := range commands[0].Commands() {
		if !cmd.Hidden {
			commands = append(commands, cmd)
		}
	}
	return commands
}

func TestEveryCommandHasAnExample(t *testing.T) {
	for _, cmd := range visibleCommands() {
		if !strings.Contains(cmd.Example, cmd.CommandPath()) || cmd.Short == "" {
			t.Errorf("%s lacks an example or a summary", cmd.CommandPath())
		}
	}
}

func TestTheManualListsEveryCommandAndFlag(t *testing.T) {
	manual, err := os.ReadFile("../../docs/commands.md")
	labtest.Check(t, err)
	for _, cmd := range visibleCommands() {
		if cmd.HasParent() && !bytes.Contains(manual, []byte("`"+cmd.Name())) {
			t.Errorf("docs/commands.md lacks the command %s", cmd.Name())
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if !flag.Hidden && !bytes.Contains(manual, []byte("--"+flag.Name)) {
				t.Errorf("docs/commands.md lacks %s --%s", cmd.Name(), flag.Name)
			}
		})
	}
}

func openTerminal(t *testing.T) *os.File {
	t.Helper()
	master := labtest.Keep(t, func() (*os.File, error) { return os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0) })
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	labtest.Check(t, err, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	return labtest.Keep(t, func() (*os.File, error) {
		return os.OpenFile("/dev/pts/"+strconv.Itoa(number), os.O_RDWR|unix.O_NOCTTY, 0)
	})
}

func TestColourIsOnlyForATerminalThatWantsIt(t *testing.T) {
	terminal := openTerminal(t)
	noColour := func(name string) string { return map[string]string{"NO_COLOR": "1"}[name] }
	if newPrinter(terminal, noVariables).paint(red, "x") == "x" {
		t.Error("a terminal gets no colour")
	}
	if newPrinter(terminal, noColour).paint(red, "x") != "x" || newPrinter(io.Discard, noVariables).paint(red, "x") != "x" {
		t.Error("colour goes where it is not wanted")
	}
}

func TestTablesLineUpAndEscapeControlCharacters(t *testing.T) {
	var out bytes.Buffer
	rows := newTable("A", "B")
	rows.add(cell{"größer", red}, 1)
	rows.add("a\nb", "")
	(&printer{out: &out, coloured: true}).table(rows)
	want := "\x1b[1mA\x1b[0m       \x1b[1mB\x1b[0m\n\x1b[31mgrößer\x1b[0m  1\na\\nb\n"
	if out.String() != want {
		t.Errorf("want %q, got %q", want, out.String())
	}
}

func TestAResultThatCannotBeWrittenIsAFailure(t *testing.T) {
	full := labtest.Keep(t, func() (*os.File, error) { return os.OpenFile("/dev/full", os.O_WRONLY, 0) })
	if status := execute(t.Context(), []string{"profiles"}, full, io.Discard, noVariables); status != exitFailed {
		t.Errorf("exit status %d", status)
	}
}
