package scan

import (
	"fmt"
	"slices"
	"strings"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
)

// Unnamed returns one line on the ports that answer beyond localhost and that no rule names,
// known private ones first. It is empty if there are none.
func Unnamed(rs *policy.Ruleset, h *host.Snapshot) (string, error) {
	const shown = 5
	listeners, _, err := inventory.Listeners(h)
	if err != nil {
		return "", err
	}
	var ports []string
	for _, port := range Judge(listeners, rs) {
		text := port.Port
		if port.Service != "" {
			text += " (" + port.Service + ")"
		}
		if port.Reach == Anyone && port.Rule == "" && !slices.Contains(ports, text) {
			ports = append(ports, text)
		}
	}
	if len(ports) == 0 {
		return "", nil
	}
	list := strings.Join(ports[:min(shown, len(ports))], ", ")
	if len(ports) > shown {
		list += fmt.Sprintf(" and %d more", len(ports)-shown)
	}
	return fmt.Sprintf("Open to anyone, as no rule names them: %s. See `portguard scan`.", list), nil
}
