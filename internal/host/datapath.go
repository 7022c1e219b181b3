package host

// datapathLinks maps a link that a network plugin makes to the plugin, for those that can forward without netfilter.
var datapathLinks = map[string]string{"cilium_host": "Cilium", "bpfin.cali": "Calico's eBPF mode", "ovs-system": "Open vSwitch"}

// DatapathOutsideNetfilter names a network plugin on this host that can masquerade pods by itself, or returns "".
func (s *Snapshot) DatapathOutsideNetfilter() string {
	for i := range s.Interfaces {
		if plugin := datapathLinks[s.Interfaces[i].Name]; plugin != "" {
			return plugin
		}
	}
	return ""
}
