// Package inventory finds what is listening on the calling thread's network namespace, and who is connected to it.
// It changes nothing. What it cannot see, for lack of privileges or of a kernel feature, it says in notes.
package inventory

import (
	"errors"
	"io/fs"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// Notes holds what an inventory could not see, each with the way to see it.
type Notes []string

// sockets fails only if TCP cannot be listed.
func (n *Notes) sockets() ([]host.Socket, error) {
	all, err := host.Sockets(policy.TCP)
	if err != nil {
		return nil, err
	}
	for _, protocol := range []policy.Protocol{policy.UDP, policy.SCTP} {
		sockets, err := host.Sockets(protocol)
		n.missed(protocol.String()+" sockets", err)
		all = append(all, sockets...)
	}
	return all, nil
}

func (n *Notes) owners(sockets []host.Socket) map[uint32]host.Process {
	owners, denied := host.Owners(sockets)
	if denied {
		n.missed("other users' processes", fs.ErrPermission)
	}
	return owners
}

// missed notes that err, unless it is nil, kept something out of the inventory.
func (n *Notes) missed(what string, err error) {
	switch {
	case errors.Is(err, fs.ErrPermission):
		*n = append(*n, what+" are not shown; run as root to see them")
	case err != nil:
		*n = append(*n, what+" may be missing: "+err.Error())
	}
}
