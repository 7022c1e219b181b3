package fleet

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"strconv"
	"strings"

	"portguard/internal/wording"
)

// firstEphemeral is where the ports begin that Linux picks at random, so that no two nodes have the same.
const firstEphemeral = 32768

type portKey struct {
	port, service, rule, reachableBy string
	exposure                         Exposure
}

// addPorts returns a digest of the private ones, whatever their order.
func (m *Merger) addPorts(node string, ports []Port) (digest uint64) {
	const mostProcesses = 4
	seen := map[portKey]bool{}
	for _, port := range ports {
		if port.Reach == "localhost" && !port.Exposed {
			continue
		}
		key := keyOf(port)
		row := entry(m.ports, key)
		*row = OpenPort{key.port, key.service, key.exposure, key.rule, key.reachableBy,
			union(row.Processes, nonEmpty(port.Process), mostProcesses), withNode(row.Nodes, node)}
		if (port.Private || port.Exposed) && !seen[key] {
			seen[key] = true
			hash := fnv.New64a()
			fmt.Fprintf(hash, "%q", key)
			digest += hash.Sum64()
		}
	}
	return digest
}

func keyOf(port Port) portKey {
	key := portKey{port: port.Port, service: port.Service, rule: port.Rule}
	switch port.Reach {
	case "anyone":
		key.exposure, key.reachableBy = Open, "anyone"
	case "interfaces":
		key.exposure, key.reachableBy = Limited, "inner interfaces"
	case "zones":
		key.exposure, key.reachableBy = Limited, wording.Abridge(port.Allow, len(port.Allow), 4, "nobody")
	default:
		key.exposure, key.reachableBy = Unknown, "unknown"
	}
	if port.Unjudged {
		key.reachableBy += " (at an address that `addresses` lacks)"
	} else if port.AuditOnly {
		key.reachableBy += " (the rule only audits)"
	}
	number, protocol, _ := strings.Cut(port.Port, "/")
	if port.Exposed {
		key.exposure = Exposed
	} else if n, _ := strconv.Atoi(number); n >= firstEphemeral && port.Service == "" && (port.Rule == "" || port.Rule == "(default)") {
		key.port, key.service = fmt.Sprintf("%d+/%s", firstEphemeral, protocol), "(ephemeral)"
	}
	return key
}

func comparePorts(a, b OpenPort) int {
	return cmp.Or(a.Exposure.rank()-b.Exposure.rank(), compareNames(a.Port, b.Port),
		cmp.Compare(a.Service, b.Service), cmp.Compare(a.Rule, b.Rule), cmp.Compare(a.ReachableBy, b.ReachableBy))
}

func nonEmpty(texts ...string) (kept []string) {
	for _, text := range texts {
		if text != "" {
			kept = append(kept, text)
		}
	}
	return kept
}
