# A Debian 12 node, and an outsider that installs the package on it and probes it from outside.
# `make test-vagrant` builds dist/kit and runs the checks; see docs/testing.md.

Vagrant.configure("2") do |config|
  config.vm.box = ENV.fetch("PORTGUARD_BOX", "debian/bookworm64")
  config.vm.synced_folder ".", "/vagrant", disabled: true
  config.vm.synced_folder "dist/kit", "/opt/kit", type: "rsync", create: true

  # The second card, eth1, joins the two machines and nothing else. Its addresses are the test's.
  config.vm.network "private_network", id: "wire", auto_config: false,
    ip: "10.0.0.2", # Unused, but VirtualBox's provider wants one.
    virtualbox__intnet: "portguard",
    libvirt__network_name: "portguard",
    libvirt__forward_mode: "veryisolated",
    libvirt__dhcp_enabled: false

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 1
      provider.memory = 1024
    end
  end

  config.vm.define "node", primary: true do |node|
    node.vm.hostname = "node"
    node.vm.provision "shell", path: "test/vm/vagrant-node.sh"
  end

  config.vm.define "outsider" do |outsider|
    outsider.vm.hostname = "outsider"
    outsider.vm.provision "checks", type: "shell",
      inline: "/opt/kit/checks -test.v -test.run TestVagrant -kit /opt/kit -vagrant-card eth1"
  end
end
