//go:build apiserver

package apiserver

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
)

const scaleNodes, scalePods = 5000, 50_000

func createNodes(b *testing.B) {
	inParallel(b, scaleNodes, func(i int) error {
		_, err := send(http.MethodPost, nodesPath+"?fieldManager=kubelet", fatNode(i))
		return err
	})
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

// inNodeRange and inCloudSubnet give a pod its addresses. Those of the cloud are scattered, and in no Node's range.
func inNodeRange(i int) []string {
	n, last := 2*(i%scaleNodes), 10+i/scaleNodes
	return []string{fmt.Sprintf("10.%d.%d.%d", 64+n/256, n%256, last), fmt.Sprintf("fd00:64:0:%x::%x", n, last)}
}

func inCloudSubnet(i int) []string {
	n := i * 40503 % (1 << 20) // an odd factor, so no two are the same
	return []string{fmt.Sprintf("10.%d.%d.%d", 128+n>>16, n>>8&255, n&255)}
}

// storePods writes the pods straight to etcd and restarts the API server: creating them through it would take many minutes.
func storePods(b *testing.B, addresses func(i int) []string) {
	const batch = 100
	start := stopAPI(b)
	inParallel(b, scalePods/batch, func(n int) error {
		objects := map[string][]byte{}
		for i := n * batch; i < (n+1)*batch; i++ {
			var stored bytes.Buffer
			pod := runningPod(i, addresses(i))
			if err := protobuf.NewSerializer(nil, nil).Encode(pod, &stored); err != nil {
				return err
			}
			objects["/registry/pods/default/"+pod.Name] = stored.Bytes()
		}
		return api.Store(b.Context(), objects)
	})
	start()
}

// runningPod returns one of 100 pods of its application.
func runningPod(i int, addresses []string) *corev1.Pod {
	app := fmt.Sprint("app", i/100)
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault, Name: fmt.Sprintf("%s-%d", app, i), UID: types.UID(fmt.Sprintf("%032x", i)), CreationTimestamp: metav1.Now(),
			Labels: map[string]string{"app": app, "pod-template-hash": fmt.Sprintf("%010x", i/100), "tier": "backend"},
		},
		Spec:   corev1.PodSpec{NodeName: scaleName(i % scaleNodes), Containers: []corev1.Container{{Name: app, Image: "registry.example.com/" + app}}},
		Status: running(addresses...),
	}
}
