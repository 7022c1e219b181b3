// Portguard closes a node's private ports to outsiders, with an eBPF fast path and an nftables fallback.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"portguard/internal/console"
	"portguard/internal/fleet/plugin"
)

// The exit statuses.
const (
	exitYes    = 0
	exitNo     = 1
	exitFailed = 2
)

// errNo is returned by a command that has worked and has printed its answer, which is no.
var errNo = errors.New("the answer is no")

func main() {
	if filepath.Base(os.Args[0]) == plugin.Name {
		os.Exit(plugin.Main(versionText()))
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks a command to finish; the second ends the process.
	context.AfterFunc(ctx, stop)
	os.Exit(execute(ctx, os.Args[1:], os.Stdout, os.Stderr, os.Getenv))
}

// execute runs one command line and returns its exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer, getenv func(string) string) int {
	a := &app{stdout: console.NewPrinter(stdout, getenv), stderr: console.NewPrinter(stderr, getenv), getenv: getenv}
	root := a.rootCommand()
	root.SetArgs(append([]string{}, args...)) // nil would make cobra read os.Args
	err := root.ExecuteContext(ctx)
	if a.stdout.Err != nil && (err == nil || errors.Is(err, errNo)) {
		err = fmt.Errorf("write the result: %w", a.stdout.Err)
	}
	switch {
	case err == nil:
		return exitYes
	case errors.Is(err, errNo):
		return exitNo
	}
	a.reportError(err)
	return exitFailed
}
