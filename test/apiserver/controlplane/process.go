package controlplane

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"portguard/internal/lab"
)

// process is a program with a log file.
type process struct {
	*lab.Process
	log string
}

func (c *ControlPlane) run(name string, args []string) (*process, error) {
	log, err := os.OpenFile(filepath.Join(c.options.Dir, name+".log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(filepath.Join(os.Getenv(BinVariable), name), args...)
	cmd.Stdout, cmd.Stderr = log, log
	started, err := c.namespace.Start(cmd)
	if err != nil {
		return nil, err
	}
	return &process{started, log.Name()}, nil
}

func (p *process) kill() { _ = p.Stop(syscall.SIGKILL) }

// lastWords returns the end of the program's log.
func (p *process) lastWords() string {
	const length = 2000
	text, _ := os.ReadFile(p.log)
	return string(text[max(0, len(text)-length):])
}
