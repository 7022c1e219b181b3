package fleet

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"portguard/internal/lab/labtest"
)

// BenchmarkReport runs the real command over 1,000 snapshots, each with 200 sources of its own.
// GNU time reads its memory, since a child of this process would start with this one's peak.
func BenchmarkReport(b *testing.B) {
	snapshots, random := madeUpFleet(1000), rand.New(rand.NewPCG(1, 2))
	for _, s := range snapshots {
		besiege(s, random)
	}
	dir, usage := save(b, snapshots), filepath.Join(b.TempDir(), "usage")
	for _, format := range []string{"table", "json", "html"} {
		b.Run(format, func(b *testing.B) {
			var cpu, peak float64
			for b.Loop() {
				cmd := exec.CommandContext(b.Context(), labtest.NeedProgram(b, "time"), "--quiet", "--output", usage, "--format", "%U %S %M",
					labtest.Binary(b), "report", "-o", format, dir)
				if err := cmd.Run(); cmd.ProcessState.ExitCode() != 1 {
					b.Fatalf("want exit status 1, got %v", err)
				}
				text, err := os.ReadFile(usage)
				var user, system, kib float64
				_, scanErr := fmt.Sscan(string(text), &user, &system, &kib)
				labtest.Check(b, err, scanErr)
				cpu, peak = cpu+user+system, max(peak, kib/1024)
			}
			b.ReportMetric(cpu/float64(b.N), "cpu-s/op")
			b.ReportMetric(peak, "peak-MiB")
		})
	}
}
