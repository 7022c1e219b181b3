//go:build apiserver

package apiserver

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const (
	openPort    = 7
	scalePolicy = `zones: {scrapers: {fromPods: {pods: app=app7}}}, rules: [{name: metrics, ports: [9100], allow: [scrapers]}]`
	// window spans one renewal of the index, and one bookmark for each watch.
	window = time.Minute
	// A kubelet with nothing new to say updates its Node every 5 minutes.
	heartbeatGap = 5 * time.Minute / scaleNodes
)

// BenchmarkScale runs the real controller and daemon against 5,000 Nodes and 50,000 pods. It ignores b.N.
func BenchmarkScale(b *testing.B) {
	createNodes(b)
	storePods(b, inNodeRange)
	b.Run("pods-in-ranges", func(b *testing.B) {
		alone, collectorAlone := steadyCores(b)
		m := startPublishing(b)
		m.timeJoins(b, "ms-join")
		m.reportMemory(b)
		reloads := m.mustMetric("portguard_reloads_total")

		daemons := startDaemons(b, scaleNodes)
		versions, _ := parts(b)
		received, published := daemons.received.Load(), daemons.published.Load()
		load, collector := steadyCores(b)
		b.ReportMetric(alone+collectorAlone, "api-cores-without")
		b.ReportMetric(load+collector-alone-collectorAlone, "api-cores-added")
		b.ReportMetric(collector-collectorAlone, "api-cores-added-by-collector")
		b.ReportMetric(float64(len(changedShards(b, versions))), "shards-written-by-heartbeats")
		b.ReportMetric(float64(daemons.published.Load()-published)/scaleNodes, "steady-events/daemon")
		b.ReportMetric(float64(daemons.received.Load()-received)/scaleNodes, "steady-bytes/daemon")
		b.ReportMetric(m.mustMetric("portguard_reloads_total")-reloads, "reloads-by-heartbeats")

		m.timeJoins(b, "ms-join-in-crowd")
	})
	b.Run("direct", func(b *testing.B) {
		m := newMachine(b)
		labtest.Echo(b, m.Node.Namespace, "udp", overlayPort, openPort)
		m.start()
		m.becomesReady()
		m.timeJoins(b, "ms-join")
		m.reportMemory(b)
	})
	storePods(b, inCloudSubnet)
	b.Run("pods-by-address", func(b *testing.B) {
		m := startPublishing(b)
		m.timeJoins(b, "ms-join")
		m.reportMemory(b)
		startDaemons(b, scaleNodes/25)
	})
}

// startPublishing starts the controller, and a real daemon that follows it.
func startPublishing(b *testing.B) *machine {
	m := newMachine(b)
	labtest.Echo(b, m.Node.Namespace, "udp", overlayPort, openPort)
	m.setPolicy(scalePolicy)
	began := time.Now()
	leader := startController(b, m.path("config.yaml"))
	for !strings.Contains(leader.log(), "msg=published") {
		if time.Sleep(100 * time.Millisecond); time.Since(began) > 4*lab.Patience {
			b.Fatal("nothing is published")
		}
	}
	b.ReportMetric(time.Since(began).Seconds(), "s-to-publish")
	m.subscribe()
	m.start()
	m.becomesReady()
	m.drops(m.Outsider, kubeletPort)
	reportMemory(b, "controller", leader.Process)
	return m
}

// startDaemons reports what it costs to start one for every Node, going by those that it starts.
func startDaemons(b *testing.B, count int) *crowd {
	before := apiServerCPU(b)
	daemons, scale := gather(b, count), scaleNodes/float64(count)
	b.ReportMetric((apiServerCPU(b)-before)*scale, "api-cpu-s/start-of-all")
	b.ReportMetric(float64(daemons.received.Load())*scale/1e9, "GB/start-of-all")
	return daemons
}

// reportMemory gives the daemon time to come to rest.
func (m *machine) reportMemory(b *testing.B) {
	time.Sleep(7 * time.Second)
	reportMemory(b, "daemon", m.daemon)
}

func reportMemory(b *testing.B, who string, process *lab.Process) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.Cmd.Process.Pid))
	for unit, name := range map[string]string{"resident": "VmRSS:", "anonymous": "RssAnon:", "peak": "VmHWM:"} {
		kiB, missing := valueIn(status, name)
		labtest.Check(b, err, missing)
		b.ReportMetric(kiB/1024, "MiB-"+who+"-"+unit)
	}
	b.ReportMetric(0, "ns/op")
}

// joiners counts the Nodes that timeJoins has made.
var joiners int

func (m *machine) timeJoins(b *testing.B, unit string) {
	const joins = 11
	var delays []float64
	cpu := m.mustMetric("process_cpu_seconds_total")
	for range joins {
		joiners++
		delays = append(delays, m.timeJoin(joiners).Seconds()*1000)
		time.Sleep(500 * time.Millisecond)
	}
	slices.Sort(delays)
	b.ReportMetric(delays[joins/2], unit+"-median")
	b.ReportMetric(delays[joins-1], unit+"-worst")
	b.ReportMetric((m.mustMetric("process_cpu_seconds_total")-cpu)*1000/joins, unit+"-daemon-cpu")
}

func (m *machine) mustMetric(name string) float64 {
	value, err := m.metric(name)
	labtest.Check(m.t, err)
	return value
}

// timeJoin returns the time from sending a new Node to the API until a datagram from its address is answered.
// Datagrams time that more finely than SYNs, which back off.
func (m *machine) timeJoin(i int) time.Duration {
	source := netip.AddrFrom4([4]byte{198, 51, 100, byte(2*i + 1)})
	labtest.Check(m.t, m.Outsider.Address("eth0", source.String()+"/32"))
	answered := func(port uint16, within time.Duration) bool {
		conn, err := m.Outsider.DialFrom(m.t.Context(), "udp", netip.AddrPortFrom(source, 0), netip.AddrPortFrom(m.Node.V4, port))
		labtest.Check(m.t, err)
		defer conn.Close()
		return lab.Exchange(conn, within) == nil
	}
	if !answered(openPort, lab.Patience) || answered(overlayPort, 100*time.Millisecond) {
		m.t.Fatalf("before it has a Node, %s should reach only the open port", source)
	}
	joiner := fatNode(scaleNodes + i)
	joiner.Status.Addresses[0].Address = source.String()
	began := time.Now()
	create(m.t, nodesPath, joiner)
	for !answered(overlayPort, 2*time.Millisecond) {
		if time.Since(began) > lab.Patience {
			m.t.Fatalf("%s is never let in", source)
		}
	}
	return time.Since(began)
}

var beat int

// steadyCores returns the API server's load while the kubelets send their heartbeats. One collection of its heap costs
// more than all else in a window, so that is timed apart, and spread over the two minutes after which Go forces one.
func steadyCores(b *testing.B) (load, collector float64) {
	before := apiServerCPU(b)
	must(b, http.MethodGet, "/debug/pprof/heap?gc=1", nil)
	collected, began := apiServerCPU(b), time.Now()
	beat++
	for i := range int(window / heartbeatGap) {
		labtest.Check(b, heartbeat(scaleName(i), beat))
		time.Sleep(time.Until(began.Add(time.Duration(i+1) * heartbeatGap)))
	}
	return (apiServerCPU(b) - collected) / time.Since(began).Seconds(), (collected - before) / (2 * time.Minute).Seconds()
}

func apiServerCPU(b *testing.B) float64 {
	seconds, err := valueIn(must(b, http.MethodGet, "/metrics", nil), "process_cpu_seconds_total")
	labtest.Check(b, err)
	return seconds
}
