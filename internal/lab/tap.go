package lab

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Tap is the far end of a tap or tun device. A write is one packet arriving in the namespace,
// a read is one that left, and Close removes the device.
type Tap struct {
	*os.File
	Index int
	// MAC is the device's own address; a tun device has none.
	MAC net.HardwareAddr
}

// Tap makes an Ethernet device with the given addresses.
func (ns *Namespace) Tap(name string, addresses ...string) (*Tap, error) {
	return ns.TapWithFlags(name, unix.IFF_TAP, addresses...)
}

// Tun makes a device whose packets start at the IP header.
func (ns *Namespace) Tun(name string, addresses ...string) (*Tap, error) {
	return ns.TapWithFlags(name, unix.IFF_TUN, addresses...)
}

// TapWithFlags makes a device with the flags of TUNSETIFF, to which it adds IFF_NO_PI.
func (ns *Namespace) TapWithFlags(name string, flags uint16, addresses ...string) (*Tap, error) {
	file, err := Get(ns, func() (*os.File, error) { return openTap(name, flags|unix.IFF_NO_PI) })
	if err != nil {
		return nil, fmt.Errorf("make %s through /dev/net/tun: %w", name, err)
	}
	link, err := ns.Link(name)
	if err == nil {
		err = errors.Join(ns.Up(name), ns.Address(name, addresses...))
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Tap{File: file, Index: link.Attrs().Index, MAC: link.Attrs().HardwareAddr}, nil
}

func openTap(name string, flags uint16) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(flags)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}
