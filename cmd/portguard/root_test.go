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

	"portguard/internal/console"
	"portguard/internal/lab/labtest"
)

func noVariables(string) string { return "" }

func visibleCommands() []*cobra.Command {
	a := &app{stdout: console.NewPrinter(io.Discard, noVariables), stderr: console.NewPrinter(io.Discard, noVariables)}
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
	if console.NewPrinter(terminal, noVariables).Paint(console.Red, "x") == "x" {
		t.Error("a terminal gets no colour")
	}
	if console.NewPrinter(terminal, noColour).Paint(console.Red, "x") != "x" || console.NewPrinter(io.Discard, noVariables).Paint(console.Red, "x") != "x" {
		t.Error("colour goes where it is not wanted")
	}
}

func TestAResultThatCannotBeWrittenIsAFailure(t *testing.T) {
	full := labtest.Keep(t, func() (*os.File, error) { return os.OpenFile("/dev/full", os.O_WRONLY, 0) })
	if status := execute(t.Context(), []string{"profiles"}, full, io.Discard, noVariables); status != exitFailed {
		t.Errorf("exit status %d", status)
	}
}
