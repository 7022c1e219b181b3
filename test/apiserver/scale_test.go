//go:build apiserver

package apiserver

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const (
	scaleNodes = 5000
	beats      = 1000
	joins      = 41
	watchers   = 200
	openPort   = 7
)

// BenchmarkScale runs the real daemon against 5,000 Nodes. It ignores b.N.
func BenchmarkScale(b *testing.B) {
	inParallel(b, scaleNodes, func(i int) error {
		_, err := send(http.MethodPost, nodesPath+"?fieldManager=kubelet", fatNode(i))
		return err
	})
	b.Run("api-server", measureAPIServer)
	b.Run("streamed", measureDaemon)
	stopAPI(b)("--feature-gates=WatchList=false")
	b.Run("paged", measureDaemon)
}

func scaleName(i int) string { return fmt.Sprintf("node%d", i) }

// fatNode returns a dual-stack Node as a busy cloud cluster has them. No two Nodes have neighbouring
// addresses or ranges, so nothing merges.
func fatNode(i int) *corev1.Node {
	high, low := 2*i/256, 2*i%256
	n := node(scaleName(i), fmt.Sprintf("172.16.%d.%d", high, low), fmt.Sprintf("fd00:16::%x", 2*i+2),
		fmt.Sprintf("10.%d.%d.0/24", 64+high, low), fmt.Sprintf("fd00:64:0:%x::/64", 2*i))
	n.Annotations["projectcalico.org/IPv4VXLANTunnelAddr"] = fmt.Sprintf("10.%d.%d.1", 64+high, low)
	n.Annotations["csi.volume.kubernetes.io/nodeid"] = fmt.Sprintf(`{"disk.csi.example.com":"i-%017x"}`, i)
	n.Labels["kubernetes.io/hostname"] = n.Name
	for label := range 24 {
		n.Labels[fmt.Sprintf("node.example.com/property-%d", label)] = fmt.Sprintf("value-%d", i%(label+1))
	}
	for image := range 50 { // the most that a kubelet reports
		name := fmt.Sprintf("registry.example.com/team-%d/service-%d", image, (i+image)%200)
		n.Status.Images = append(n.Status.Images, corev1.ContainerImage{
			Names: []string{fmt.Sprintf("%s@sha256:%x", name, sha256.Sum256([]byte(name))), name + ":v1.22.3"}, SizeBytes: 1e8,
		})
	}
	for _, condition := range []corev1.NodeConditionType{"NetworkUnavailable", "MemoryPressure", "DiskPressure", "PIDPressure", "Ready"} {
		n.Status.Conditions = append(n.Status.Conditions, corev1.NodeCondition{
			Type: condition, Status: corev1.ConditionFalse, Reason: "KubeletHasNo" + string(condition),
			Message: "kubelet has no " + string(condition), LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
		})
	}
	n.Status.Capacity = corev1.ResourceList{}
	for _, name := range []corev1.ResourceName{"cpu", "memory", "pods", "ephemeral-storage", "hugepages-2Mi"} {
		n.Status.Capacity[name] = resource.MustParse("110")
	}
	id := fmt.Sprintf("%032x", i)
	n.Status.NodeInfo = corev1.NodeSystemInfo{MachineID: id, SystemUUID: id, BootID: id, KubeletVersion: "v1.34.3", OSImage: "Debian GNU/Linux 12"}
	return n
}

func measureDaemon(b *testing.B) {
	m := newMachine(b)
	labtest.Echo(b, m.Node.Namespace, "udp", overlayPort, openPort)
	labtest.Binary(b)
	daemonMetric := func(name string) float64 {
		value, err := m.metric(name)
		labtest.Check(b, err)
		return value
	}
	began, apiBefore := time.Now(), apiServerCPU(b)
	m.start()
	m.becomesReady()
	b.ReportMetric(time.Since(began).Seconds(), "s-to-ready")
	b.ReportMetric(apiServerCPU(b)-apiBefore, "api-cpu-s/list")
	m.drops(m.Outsider, kubeletPort)

	reloads, cpu := daemonMetric("portguard_reloads_total"), daemonMetric("process_cpu_seconds_total")
	heartbeats(b)
	b.ReportMetric((daemonMetric("process_cpu_seconds_total")-cpu)*1e6/beats, "cpu-µs/heartbeat")
	b.ReportMetric(daemonMetric("portguard_reloads_total")-reloads, "reloads-by-heartbeats")

	var delays []float64
	for i := range joins {
		delays = append(delays, m.timeJoin(i).Seconds()*1000)
		time.Sleep(500 * time.Millisecond)
	}
	slices.Sort(delays)
	b.ReportMetric(delays[joins/2], "ms-join-median")
	b.ReportMetric(delays[joins-1], "ms-join-worst")

	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", m.daemon.Cmd.Process.Pid))
	for unit, name := range map[string]string{"MiB-resident": "VmRSS:", "MiB-peak": "VmHWM:"} {
		kiB, missing := valueIn(status, name)
		labtest.Check(b, err, missing)
		b.ReportMetric(kiB/1024, unit)
	}
	b.ReportMetric(0, "ns/op")
}

// timeJoin returns the time from sending a new Node to the API until a datagram from its address is answered.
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

// heartbeats makes one each for some of the Nodes.
func heartbeats(b *testing.B) {
	beat++
	inParallel(b, beats, func(i int) error { return heartbeat(scaleName(i), beat) })
}

func apiServerCPU(b *testing.B) float64 {
	seconds, err := valueIn(must(b, http.MethodGet, "/metrics", nil), "process_cpu_seconds_total")
	labtest.Check(b, err)
	return seconds
}

// measureAPIServer finds what one more watcher adds to the cost of a heartbeat. Each has a connection of its own.
func measureAPIServer(b *testing.B) {
	cost := func() float64 {
		before := apiServerCPU(b)
		heartbeats(b)
		time.Sleep(time.Second) // for the last events to go out
		return apiServerCPU(b) - before
	}
	alone := cost()

	sample := read[corev1.Node](b, thisNodePath)
	from := read[corev1.NodeList](b, nodesPath+"?limit=1").ResourceVersion
	ctx, cancel := context.WithCancel(b.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer cancel()
	for range watchers {
		body := openWatch(ctx, b, from)
		readers.Go(func() {
			defer body.Close()
			if _, err := io.Copy(io.Discard, body); ctx.Err() == nil {
				b.Errorf("a watch ended early: %v", err)
			}
		})
	}
	b.ReportMetric((cost()-alone)*1e6/beats/watchers, "api-cpu-µs/event")
	b.ReportMetric(float64(sample.Size()), "bytes/node")
	b.ReportMetric(0, "ns/op")
}

func openWatch(ctx context.Context, b *testing.B, from string) io.ReadCloser {
	client, err := rest.HTTPClientFor(&rest.Config{
		Host: api.URL(), BearerToken: directToken, TLSClientConfig: rest.TLSClientConfig{CAFile: api.CAFile}, Dial: control.DialContext,
	})
	labtest.Check(b, err)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, api.URL()+nodesPath+"?watch=true&resourceVersion="+from, nil)
	labtest.Check(b, err)
	request.Header.Set("Accept", "application/vnd.kubernetes.protobuf")
	response, err := client.Do(request)
	labtest.Check(b, err)
	labtest.Check(b, equal("status", response.StatusCode, http.StatusOK))
	return response.Body
}
