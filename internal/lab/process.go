package lab

import (
	"os/exec"
	"syscall"
)

// Process is a command that was started in a namespace.
type Process struct {
	Cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// Start starts a command in the namespace. The kernel kills it if this process dies first.
func (ns *Namespace) Start(cmd *exec.Cmd) (*Process, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	p := &Process{Cmd: cmd, done: make(chan struct{})}
	started := make(chan struct{})
	go func() {
		defer close(p.done)
		// The death signal follows the thread that forked, so that thread is held until the command ends.
		p.err = ns.Do(func() error {
			if err := cmd.Start(); err != nil {
				return err
			}
			close(started)
			return cmd.Wait()
		})
	}()
	select {
	case <-started:
	case <-p.done:
		if cmd.Process == nil {
			return nil, p.err
		}
	}
	return p, nil
}

// Run runs a command in the namespace to its end.
func (ns *Namespace) Run(cmd *exec.Cmd) error {
	p, err := ns.Start(cmd)
	if err != nil {
		return err
	}
	return p.Wait()
}

// Done is closed when the command has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the command to end, and returns what exec.Cmd.Wait did. It can be called again.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Stop sends a signal, unless the command has ended, and waits.
func (p *Process) Stop(signal syscall.Signal) error {
	_ = p.Cmd.Process.Signal(signal)
	return p.Wait()
}
