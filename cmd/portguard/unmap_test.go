package main

import (
	"fmt"
	"os"
	"testing"

	"portguard/internal/lab/labtest"
)

func TestStartUpCodeIsUnmapped(t *testing.T) {
	filePages := func() (pages int) {
		statm, err := os.ReadFile("/proc/self/statm")
		labtest.Check(t, err)
		_, err = fmt.Sscan(string(statm), new(int), new(int), &pages)
		labtest.Check(t, err)
		return pages
	}
	before := filePages()
	unmapStartUpCode()
	if after := filePages(); after >= before {
		t.Errorf("%d pages of files are mapped, and %d were", after, before)
	}
}
