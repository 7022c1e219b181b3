package nft

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/google/nftables/userdata"

	"portguard/internal/policy"
)

// What belongs to a rule is named KIND_RULE_ID, so that it is found again with no policy at hand.
const (
	droppedCounter = "dropped"
	auditedCounter = "audited"
)

// digestPrefix leads the name of an empty chain that records the Ruleset's digest.
// Unlike a comment on a rule, it outlasts `nft flush table`.
const digestPrefix = "digest_"

func ruleItem(kind, rule string) string {
	return fmt.Sprintf("%s_%s_%016x", kind, identifier(rule), uint64(policy.IDOf(rule)))
}

func parseRuleItem(name string) (kind string, rule policy.RuleID, ok bool) {
	kind, _, _ = strings.Cut(name, "_")
	id, err := strconv.ParseUint(name[strings.LastIndexByte(name, '_')+1:], 16, 64)
	return kind, policy.RuleID(id), err == nil
}

// identifier makes a user's text fit inside a name that nft can read back.
func identifier(text string) string {
	const longest = 32
	words := strings.FieldsFunc(text, func(r rune) bool {
		return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r)
	})
	joined := strings.Join(words, "-")
	return joined[:min(len(joined), longest)]
}

// comment encodes text as a rule's comment. nft prints comments with no escaping, and reads up to 128 bytes.
func comment(text string) []byte {
	const longest = 120
	if text == "" {
		return nil
	}
	safe := strings.Map(func(r rune) rune {
		if r == '"' || r == '\\' || !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, text)
	return userdata.AppendString(nil, userdata.TypeComment, strings.ToValidUTF8(safe[:min(len(safe), longest)], ""))
}
