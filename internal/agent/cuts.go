package agent

import (
	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
)

// Banned returns every address that a ban holds.
func (n Node) Banned() (addrset.Set, error) {
	list, err := n.Bans()
	var banned addrset.Builder
	for _, ban := range list.Bans {
		banned.AddPrefix(ban.Prefix)
	}
	return banned.Set(), err
}

// Cuts is inventory.Cuts with this node's bans, which begin to cut when the mode turns to enforce.
func (n Node) Cuts(before, after *policy.Ruleset, h *host.Snapshot, sshConnection string) ([]inventory.Cut, inventory.Notes, error) {
	banned, unread := n.Banned()
	cuts, notes, err := inventory.Cuts(before, after, banned, h, sshConnection)
	if unread != nil {
		notes = append(notes, "connections that a ban would cut may be missing: "+unread.Error())
	}
	return cuts, notes, err
}
