package fleet

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
)

// Compiling for another system takes minutes, so this checks only the imports. `make plugins` compiles.
func TestThePluginImportsNothingThatWindowsLacks(t *testing.T) {
	list := exec.CommandContext(t.Context(), labtest.NeedProgram(t, "go"), "list", "-deps", "-buildvcs=false", "portguard/cmd/kubectl-portguard")
	list.Env = append(os.Environ(), "GOOS=windows")
	output, err := list.CombinedOutput()
	if text := string(output); err != nil || !strings.Contains(text, "portguard/internal/fleet/plugin") ||
		strings.Contains(text, "golang.org/x/sys/unix") || strings.Contains(text, "netlink") {
		t.Errorf("%v:\n%s", err, output)
	}
}
