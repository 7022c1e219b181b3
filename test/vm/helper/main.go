// Command helper runs in a test's guest.
//
//	helper echo PORT      serves TCP and UDP on every address, and sends back what it gets
//	helper reach ADDR     exchanges a message with such a server over TCP and UDP, and exits
//	helper refuse-bpf     makes the kernel refuse the bpf system call to everyone, until it is killed
//
// The others print "ready" when they have taken effect.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"portguard/internal/lab"
)

func main() {
	switch {
	default:
		log.Fatal("usage: helper echo PORT | helper reach ADDR | helper refuse-bpf")
	case len(os.Args) == 3 && os.Args[1] == "echo":
		echo(":" + os.Args[2])
	case len(os.Args) == 3 && os.Args[1] == "reach":
		reach(os.Args[2])
		return
	case len(os.Args) == 2 && os.Args[1] == "refuse-bpf":
		defer refuseBPF().Close()
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	fmt.Println("ready")
	<-stop
}

func echo(address string) {
	streams := must(net.Listen("tcp", address))
	go func() {
		for {
			conn := must(streams.Accept())
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn) // The prober judges what came back.
			}()
		}
	}()
	datagrams := must(net.ListenPacket("udp", address))
	go func() {
		buffer := make([]byte, 1500)
		for {
			if n, peer, err := datagrams.ReadFrom(buffer); err == nil {
				_, _ = datagrams.WriteTo(buffer[:n], peer)
			}
		}
	}()
}

func reach(address string) {
	for _, network := range []string{"tcp", "udp"} {
		if err := lab.Exchange(must(net.DialTimeout(network, address, lab.Patience)), lab.Patience); err != nil {
			log.Fatal(err)
		}
	}
}

// refuseBPF denies the call from a security module's hook, as SELinux does on a hardened host.
func refuseBPF() link.Link {
	program := must(ebpf.NewProgram(&ebpf.ProgramSpec{
		Type:         ebpf.LSM,
		AttachType:   ebpf.AttachLSMMac,
		AttachTo:     "bpf",
		License:      "GPL",
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, -int32(syscall.EACCES)), asm.Return()},
	}))
	// AttachLSM would go on to ask the kernel about the link, and be refused.
	return must(link.AttachRawLink(link.RawLinkOptions{Program: program, Attach: ebpf.AttachLSMMac}))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
