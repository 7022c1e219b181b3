package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ParsePorts reads one entry of a rule's ports: 10250, 53/udp, tcp/2379-2381, 2379:2381 or ip-proto-4.
func ParsePorts(text string) (PortRange, error) {
	ports, err := parsePorts(strings.ToLower(trim(text)))
	if err != nil {
		return PortRange{}, fmt.Errorf("bad port %s: %w", quote(text), err)
	}
	return ports, nil
}

// protocolNumbers turns the names that people try into a hint.
var protocolNumbers = map[string]Protocol{"icmp": 1, "igmp": 2, "ipip": 4, "gre": 47, "esp": 50, "ah": 51, "ospf": 89, "vrrp": 112}

func parsePorts(text string) (PortRange, error) {
	if number, ok := strings.CutPrefix(text, "ip-proto-"); ok {
		return parseWholeProtocol(number)
	}
	if protocol, ok := protocolNumbers[text]; ok {
		return PortRange{}, fmt.Errorf("a whole protocol goes by its number: did you mean %s?", protocol)
	}
	numbers, name, hasProtocol := strings.Cut(text, "/")
	switch {
	case !hasProtocol && startsWithLetter(text):
		return PortRange{}, errors.New("write a number or a range, such as 10250, 53/udp or 2379-2381/tcp")
	case !hasProtocol:
		name = TCP.String()
	case startsWithLetter(numbers) && !startsWithLetter(trim(name)):
		numbers, name = name, numbers
	}
	protocols := map[string]Protocol{"tcp": TCP, "udp": UDP, "sctp": SCTP}
	protocol, ok := protocols[trim(name)]
	if !ok {
		return PortRange{}, errors.New(unknown("protocol", trim(name), []string{"tcp", "udp", "sctp"}))
	}
	from, to, _ := cutRange(numbers, "-:\u2013")
	first, firstErr := parseDecimal(trim(from), "a port", 1, math.MaxUint16)
	last, lastErr := parseDecimal(trim(to), "a port", 1, math.MaxUint16)
	if err := cmp.Or(firstErr, lastErr); err != nil {
		return PortRange{}, err
	}
	if last < first {
		return PortRange{}, fmt.Errorf("the range runs backwards: did you mean %d-%d?", last, first)
	}
	return PortRange{protocol, uint16(first), uint16(last)}, nil
}

func parseWholeProtocol(text string) (PortRange, error) {
	number, err := parseDecimal(text, "a protocol", 0, math.MaxUint8)
	if err != nil {
		return PortRange{}, err
	}
	protocol := Protocol(number)
	switch protocol {
	case TCP, UDP, SCTP:
		return PortRange{}, fmt.Errorf("that is %s, which has ports: write 1-65535/%[1]s for all of them", protocol)
	case 58:
		return PortRange{}, errors.New("that is ICMPv6, without which IPv6 stops working: remove it")
	case 0, 43, 44, 60:
		return PortRange{}, errors.New("that is an IPv6 extension header, not a protocol: name the protocol behind it")
	}
	return PortRange{Protocol: protocol}, nil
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

func (r PortRange) compare(other PortRange) int {
	return cmp.Or(cmp.Compare(r.Protocol, other.Protocol), cmp.Compare(r.First, other.First))
}

// portSet holds sorted ranges, of which no two overlap or touch.
type portSet []PortRange

func newPortSet(ranges ...[]PortRange) portSet {
	all := slices.Concat(ranges...)
	slices.SortFunc(all, PortRange.compare)
	var set portSet
	for _, next := range all {
		if last := len(set) - 1; last >= 0 && set[last].Protocol == next.Protocol && int(next.First) <= int(set[last].Last)+1 {
			set[last].Last = max(set[last].Last, next.Last)
		} else {
			set = append(set, next)
		}
	}
	return set
}

func (s portSet) without(holes portSet) portSet {
	var rest portSet
nextRange:
	for _, r := range s {
		for ; len(holes) > 0; holes = holes[1:] {
			hole := holes[0]
			if hole.Protocol > r.Protocol || hole.Protocol == r.Protocol && hole.First > r.Last {
				break
			}
			if hole.Protocol < r.Protocol || hole.Last < r.First {
				continue
			}
			if r.First < hole.First {
				rest = append(rest, PortRange{r.Protocol, r.First, hole.First - 1})
			}
			if hole.Last >= r.Last {
				continue nextRange // the same hole may reach into the next range
			}
			r.First = hole.Last + 1
		}
		rest = append(rest, r)
	}
	return rest
}

func (s portSet) intersect(other portSet) portSet { return s.without(s.without(other)) }

func (s portSet) String() string {
	texts := make([]string, len(s))
	for i, r := range s {
		texts[i] = r.String()
	}
	return enumerate(texts, "and")
}
