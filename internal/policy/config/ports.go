package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"portguard/internal/policy"
	"portguard/internal/wording"
)

// ParsePorts reads one entry of a rule's ports: ssh, dns/udp, 10250, 53/udp, tcp/2379-2381, 2379:2381 or ip-proto-4.
func ParsePorts(text string) (policy.PortSet, error) { return parsePortEntry(text, policy.PortRange{}) }

func parsePortEntry(text string, nodePorts policy.PortRange) (policy.PortSet, error) {
	entry := strings.ToLower(trim(text))
	if ports, known := namedPorts(entry, nodePorts); len(ports) > 0 {
		return ports, nil
	} else if known {
		return nil, fmt.Errorf("bad port %s: the name does not stand for a port of that protocol: write the number", wording.Quote(text))
	}
	ports, err := parsePorts(entry)
	if err != nil {
		return nil, fmt.Errorf("bad port %s: %w", wording.Quote(text), err)
	}
	if ports.Protocol == policy.ICMP {
		return policy.PortSet{ports, {Protocol: policy.Ping4}}, nil
	}
	return policy.PortSet{ports}, nil
}

func parseNodePorts(text string) (policy.PortRange, error) {
	ports, err := parsePorts(text)
	if err != nil || strings.Contains(text, "/") || !ports.Protocol.HasPorts() {
		return ports, fmt.Errorf("bad nodePorts %s: write the API server's --service-node-port-range, such as 30000-32767", wording.Quote(text))
	}
	return ports, nil
}

// protocolNumbers turns the names that people try into a hint.
var protocolNumbers = map[string]policy.Protocol{"icmp": 1, "igmp": 2, "ipip": 4, "gre": 47, "esp": 50, "ah": 51, "ospf": 89, "vrrp": 112}

func parsePorts(text string) (policy.PortRange, error) {
	if number, ok := strings.CutPrefix(text, "ip-proto-"); ok {
		return parseWholeProtocol(number)
	}
	if protocol, ok := protocolNumbers[text]; ok {
		return policy.PortRange{}, fmt.Errorf("a whole protocol goes by its number: did you mean %s?", protocol)
	}
	numbers, name, hasProtocol := strings.Cut(text, "/")
	switch {
	case !hasProtocol && startsWithLetter(text):
		if meant := wording.Closest(text, PortNames()); meant != "" {
			return policy.PortRange{}, fmt.Errorf("did you mean %q?", meant)
		}
		return policy.PortRange{}, errors.New("write a number or a range, such as 10250, 53/udp or 2379-2381/tcp, or a name such as ssh")
	case !hasProtocol:
		name = policy.TCP.String()
	case startsWithLetter(numbers) && !startsWithLetter(trim(name)):
		numbers, name = name, numbers
	}
	protocols := map[string]policy.Protocol{"tcp": policy.TCP, "udp": policy.UDP, "sctp": policy.SCTP}
	protocol, ok := protocols[trim(name)]
	if !ok {
		return policy.PortRange{}, errors.New(wording.Unknown("protocol", trim(name), []string{"tcp", "udp", "sctp"}))
	}
	from, to, _ := cutRange(numbers, "-:\u2013")
	first, firstErr := parseDecimal(trim(from), "a port", 1, math.MaxUint16)
	last, lastErr := parseDecimal(trim(to), "a port", 1, math.MaxUint16)
	if err := cmp.Or(firstErr, lastErr); err != nil {
		return policy.PortRange{}, err
	}
	if last < first {
		return policy.PortRange{}, fmt.Errorf("the range runs backwards: did you mean %d-%d?", last, first)
	}
	return policy.PortRange{Protocol: protocol, First: uint16(first), Last: uint16(last)}, nil
}

func parseWholeProtocol(text string) (policy.PortRange, error) {
	number, err := parseDecimal(text, "a protocol", 0, math.MaxUint8)
	if err != nil {
		return policy.PortRange{}, err
	}
	protocol := policy.Protocol(number)
	switch protocol {
	case policy.TCP, policy.UDP, policy.SCTP:
		return policy.PortRange{}, fmt.Errorf("that is %s, which has ports: write 1-65535/%[1]s for all of them", protocol)
	case policy.ICMPv6:
		return policy.PortRange{}, errors.New("that is ICMPv6, without which IPv6 stops working: remove it, or name ping")
	case 0, 43, 44, 60:
		return policy.PortRange{}, errors.New("that is an IPv6 extension header, not a protocol: name the protocol behind it")
	}
	return policy.PortRange{Protocol: protocol}, nil
}

func startsWithLetter(text string) bool {
	first, _ := utf8.DecodeRuneInString(text)
	return unicode.IsLetter(first)
}

// cutRange splits text at the first of the separators. A single value is both ends.
func cutRange(text, separators string) (from, to string, isRange bool) {
	i := strings.IndexAny(text, separators)
	if i < 0 {
		return text, text, false
	}
	_, width := utf8.DecodeRuneInString(text[i:])
	return text[:i], text[i+width:], true
}

// parseDecimal takes plain digits only, since programs disagree on what 010 and 0x10 mean.
func parseDecimal(text, what string, lowest, highest int) (int, error) {
	number, err := strconv.Atoi(text)
	switch {
	case err != nil || text[0] == '+' || text[0] == '-' || number < lowest || number > highest:
		return 0, fmt.Errorf("%s is a decimal number from %d to %d", what, lowest, highest)
	case len(text) > 1 && text[0] == '0':
		return 0, fmt.Errorf("some programs read leading zeros as octal: did you mean %d?", number)
	}
	return number, nil
}
