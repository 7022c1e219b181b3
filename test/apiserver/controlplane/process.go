package controlplane

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/vishvananda/netns"
)

type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// enter moves the calling goroutine into the control plane's namespace for good:
// its thread stays locked, and so ends with it.
func (c *ControlPlane) enter() error {
	runtime.LockOSThread()
	return netns.Set(c.namespace)
}

// run starts a program that dies with this process, however that ends.
func (c *ControlPlane) run(name string, args []string) (*process, error) {
	p := &process{
		cmd:    exec.Command(filepath.Join(os.Getenv(BinVariable), name), args...),
		log:    filepath.Join(c.options.Dir, name+".log"),
		exited: make(chan struct{}),
	}
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	started := make(chan error)
	go func() { // Pdeathsig follows the thread, so this goroutine outlives the program
		defer close(p.exited)
		err := c.enter()
		if err == nil {
			err = p.cmd.Start()
		}
		started <- err
		_ = p.cmd.Wait()
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// lastWords returns the end of the program's log.
func (p *process) lastWords() string {
	const length = 2000
	text, _ := os.ReadFile(p.log)
	return string(text[max(0, len(text)-length):])
}
