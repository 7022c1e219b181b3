package nft

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// fingerprintPrefix leads the name of an empty chain that says which layout the table was given.
// By it, any process tells damage from a change of the host, or of portguard's version.
const fingerprintPrefix = "layout_"

// fingerprint needs no sets: rules name them, and they are named after their contents. It leaves out what ChangeBans adds.
func (l *layout) fingerprint() string {
	hash := sha256.New()
	for _, c := range l.chains {
		hash.Write(append([]byte(c.name), c.base...))
		for _, r := range c.rules {
			if !isBanRule(c.name, r.code) {
				hash.Write(r.code)
			}
		}
	}
	return fmt.Sprintf("%s%x", fingerprintPrefix, hash.Sum(nil)[:8])
}

// wasGiven reports whether the table was last brought to that layout, whatever has befallen it since.
func (s *listing) wasGiven(l *layout) bool {
	for name := range s.chains {
		if strings.HasPrefix(name, fingerprintPrefix) && l.named[name] {
			return true
		}
	}
	return false
}
