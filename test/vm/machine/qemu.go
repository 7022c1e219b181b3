package machine

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// Config is a guest's hardware. It has no network card until Plug adds one.
type Config struct {
	Kernel Kernel
	// MemoryMiB is 1024 unless set.
	MemoryMiB int
	// CPUs is 2 unless set. One costs far less to emulate, above all on a busy host.
	CPUs int
	// CommandLine is added to the kernel's.
	CommandLine string
	// Args is added to qemu's.
	Args []string
	// Files is a folder whose tree is laid over the guest's root. It may be empty.
	Files string
	// Extras go on the disk of BootServer.
	Extras Extras

	descriptors []*os.File
}

// pass hands a file to qemu, and returns the number of its descriptor there.
func (c *Config) pass(file *os.File) int {
	c.descriptors = append(c.descriptors, file)
	return 2 + len(c.descriptors)
}

// process is a running qemu.
type process struct {
	consolePath string
	exited      chan struct{}
}

// kernelTrouble matches what a kernel logs when it has crashed, or killed a process for memory.
var kernelTrouble = regexp.MustCompile(`Kernel panic|Oops|BUG: (unable|kernel)|Out of memory`)

// noHardening spares the emulator work. `mitigations=off` would also make the BPF verifier more lenient.
const noHardening = "nopti nospectre_v2 retbleed=off spec_rstack_overflow=off init_on_alloc=0"

// amd64CPU leaves out what is slower to emulate than the code that a guest runs without it.
const amd64CPU = "max,la57=off,erms=off,avx=off,avx2=off,fma=off,f16c=off,vaes=off"

// start runs qemu until the test ends, and shows the end of the console if the test has failed.
//
// It always emulates: where /dev/kvm is nested, it may open and then hang the guest.
func start(t testing.TB, c Config) *process {
	t.Helper()
	p := &process{consolePath: filepath.Join(t.TempDir(), "console.log"), exited: make(chan struct{})}
	program, board, cpu, console := "qemu-system-x86_64", "pc", amd64CPU, "ttyS0"
	if c.Kernel.Arch == "arm64" {
		program, board, cpu, console = "qemu-system-aarch64", "virt", "cortex-a72", "ttyAMA0"
	}
	if c.MemoryMiB == 0 {
		c.MemoryMiB = 1024
	}
	cmd := exec.Command(program, append([]string{
		"-machine", board, "-cpu", cpu, "-accel", "tcg", "-smp", strconv.Itoa(cmp.Or(c.CPUs, 2)), "-m", strconv.Itoa(c.MemoryMiB),
		"-nodefaults", "-display", "none", "-serial", "file:" + p.consolePath, "-device", "virtio-rng-pci",
		"-kernel", filepath.Join(c.Kernel.Fetch(t), "vmlinuz"), "-initrd", initramfs(t, c.Kernel, c.Files),
		// The timer check fails now and then on a busy host.
		"-append", fmt.Sprintf("console=%s loglevel=4 panic=-1 no_timer_check cryptomgr.notests net.ifnames=0 %s %s", console, noHardening, c.CommandLine),
	}, c.Args...)...)
	var messages strings.Builder
	cmd.Stderr, cmd.ExtraFiles = &messages, c.descriptors
	// With huge pages, qemu finds its translated code sooner.
	cmd.Env = append(os.Environ(), "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
	// The guest must not outlive a test binary that is killed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// The signal is sent when the parent thread ends, so this one is kept until qemu has gone.
		runtime.LockOSThread()
		started <- cmd.Start()
		_ = cmd.Wait() // Being killed is the usual end.
		close(p.exited)
	}()
	check(t, <-started)
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // It may have powered off.
		<-p.exited
		log := p.Console()
		if trouble := kernelTrouble.FindString(log); trouble != "" {
			t.Errorf("the guest's kernel logged %q", trouble)
		}
		if t.Failed() {
			t.Logf("qemu: %s\nthe end of the console:\n%s", &messages, log[max(0, len(log)-6000):])
		}
	})
	return p
}

// Console returns all that the guest has written to its console.
func (p *process) Console() string {
	text, err := os.ReadFile(p.consolePath)
	if err != nil {
		return err.Error()
	}
	return string(text)
}
