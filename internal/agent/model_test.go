package agent

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

var sequences = flag.Int("sequences", 200, "how many random sequences the model test plays")

const daemonsFile, otherFile, zoneFile = "/etc/config.yaml", "/etc/other.yaml", "/etc/admins.txt"

// These ports stand for the ways in that `block`, `addresses` and `default` close.
const fromListed, toFloating, unnamed = 80, 1, 9999

var (
	namedPorts = []uint16{22, 2379, 10250, 10255}
	modelPorts = append([]uint16{fromListed, toFloating, unnamed}, namedPorts...)
	outsider   = netip.MustParseAddr("203.0.113.9")
)

// word is one text that the operator wrote, and what it means to an outsider once all members are known.
type word struct {
	name, text string
	mode       policy.Mode
	kubernetes bool
	fetches    bool
	closes     []uint16
}

var noGuard = &word{name: "no guard", mode: policy.Disabled}

// model plays an operator and a hostile world against the reconciler. It judges by what was said, not by what is compiled.
type model struct {
	fake
	t      *testing.T
	random *rand.Rand
	log    []string
	words  map[string]*word

	daemon *reconciler
	file   *members.File
	inFile *word
	// written is when the daemon's file was.
	written time.Time

	// entitled holds the words that may open ports; entitledAtBoot, those that still may if what is not saved is lost.
	entitled, entitledAtBoot []*word
	// forced may also open ports for want of members. undone may not be enforced at all.
	// wanted has been confirmed, if only by a command that was killed.
	forced, undone, wanted []*word
	inKernel               *word
	// tried holds the words on trial, and wayBack what they replaced.
	tried   []*word
	wayBack *word
	// bootable holds the digests that a boot may restore. It is nil while the state is lost.
	bootable []string
	// behind is set while the state may not describe the kernel.
	behind bool
}

func TestNoPortOpensWithoutTheOperatorsWord(t *testing.T) {
	for seed := range *sequences {
		m := &model{t: t, random: rand.New(rand.NewPCG(uint64(seed), 9)), log: []string{fmt.Sprint("seed ", seed)}, inKernel: noGuard, bootable: []string{""}}
		m.fake = fake{listsDown: seed%3 == 0, noServices: seed%2 == 0, files: map[string]string{zoneFile: "192.0.2.1"}, timers: map[string]*state.Trial{}, loading: m.judge}
		m.words = map[string]*word{}
		m.editFile()
		for range 60 {
			m.step()
		}
		m.recover()
	}
}

func (m *model) failf(format string, args ...any) {
	m.t.Helper()
	m.t.Fatalf("%s\n=> %s", strings.Join(m.log, "\n"), fmt.Sprintf(format, args...))
}

func (m *model) logf(format string, args ...any) { m.log = append(m.log, fmt.Sprintf(format, args...)) }

func (m *model) oneIn(n int) bool { return m.random.IntN(n) == 0 }

func (m *model) newWord() *word {
	w := &word{name: fmt.Sprint("w", len(m.words)), mode: policy.Enforce, kubernetes: m.oneIn(2)}
	if m.oneIn(5) {
		w.mode = []policy.Mode{policy.Audit, policy.Audit, policy.Disabled}[m.random.IntN(3)]
	}
	cluster := ", cluster: [10.0.0.0/8]"
	if w.kubernetes {
		cluster = ""
	}
	keys, list, balancers := m.wholeHost(w)
	w.text = fmt.Sprintf("version: 1\nmode: %s\nkubernetes: {enabled: %t, loadBalancers: %t}\nzones: {admins: {files: [admins.txt]}%s%s}\n%srules:\n"+
		"  - {name: %s, ports: [%d], allow: [admins]}\n", w.mode, w.kubernetes, balancers, cluster, list, keys, w.name, toFloating)
	for _, port := range namedPorts {
		named := !m.oneIn(3)
		if named && w.kubernetes && port == 22 {
			w.text += "  - {name: bastion, ports: [22], allow: [any], onNodes: role=bastion}\n"
		}
		if named {
			w.text += fmt.Sprintf("  - {name: p%d, ports: [%[1]d], allow: [%s]}\n", port, m.oneOf("admins", "nodes", "cluster"))
		}
		if named || port != 22 && slices.Contains(w.closes, unnamed) {
			w.closes = append(w.closes, port)
		}
	}
	w.text += fmt.Sprintf("  - {name: public, ports: [ssh, %d, 6443, 10256, nodeports], allow: [any]}\n", fromListed)
	if w.mode != policy.Enforce {
		w.closes = nil
	}
	m.words[w.name] = w
	m.logf("  %s: mode %s, kubernetes %t, closes %d", w.name, w.mode, w.kubernetes, w.closes)
	return w
}

func (m *model) oneOf(texts ...string) string { return texts[m.random.IntN(len(texts))] }

// wholeHost gives a word some of `default`, `block` and `addresses`, each written out or left to an answer.
func (m *model) wholeHost(w *word) (keys, zone string, balancers bool) {
	if m.oneIn(2) {
		keys, w.closes = "default: "+m.oneOf("drop", "{allow: [cluster]}")+"\n", append(w.closes, unnamed)
	}
	if !m.oneIn(3) {
		zone = ", abusers: [" + listed.String() + "]"
		if w.fetches = !m.oneIn(3); w.fetches {
			zone = fmt.Sprintf(", abusers: {urls: ['https://lists.example/%d']}", m.random.IntN(4))
		}
		keys, w.closes = keys+"block: [abusers]\n", append(w.closes, fromListed)
	}
	if !m.oneIn(3) {
		if balancers = w.kubernetes && m.oneIn(2); !balancers {
			keys += "addresses: [" + floating.String() + "]\n"
		}
		w.closes = append(w.closes, toFloating)
	}
	return keys, zone, balancers
}

func drops(rs *policy.Ruleset, port uint16) bool {
	packet := policy.Packet{Source: outsider, Protocol: policy.TCP, Port: port, Interface: "eth0"}
	if port == fromListed {
		packet.Source = listed
	}
	return rs != nil && (port != toFloating || rs.Addresses.Contains(floating)) && rs.Judge(packet).Action == policy.Drop
}

// judge sees every change of the kernel.
func (m *model) judge(next *policy.Ruleset) {
	w := noGuard
	if next != nil {
		w = m.words[next.Rules[0].Name]
	}
	m.logf("  the kernel takes %s", w.name)
	said := func(by *word) bool { return by == w || by != nil && w == noGuard && by.mode == policy.Disabled }
	// The command that left a policy passing for its own trial has said so.
	record := m.stored.Trial
	lapses := m.behind && record != nil && record.Revision.Digest == m.digest() && said(m.wordOf(record.Previous))
	goesBack := len(m.tried) > 0 && said(m.wayBack) || lapses
	// The one documented exception: with the state gone, a daemon that follows the cluster must not stand still.
	follows := m.behind && m.daemon != nil && w == m.inFile && (w.kubernetes || w.fetches) && w.mode == policy.Enforce
	for _, port := range modelPorts {
		switch {
		case !drops(m.ruleset, port) || drops(next, port) || goesBack:
		case len(m.tried) > 0 && w == m.inFile && !slices.Contains(m.wayBack.closes, port):
			// A daemon goes from a trial straight to its file, if that opens no more than the way back would.
		case slices.Contains(w.closes, port) && !slices.Contains(m.forced, w):
			m.failf("port %d opens, though %s closes it", port, w.name)
		case !slices.ContainsFunc(m.entitled, said) && !follows:
			m.failf("port %d opens for %s, which is not the operator's latest word", port, w.name)
		}
	}
	if m.session && cutsSession(next) {
		// Members and lists that come later are never held, and nor is the way back to the last good policy.
		foreseen := m.inKernel == noGuard || slices.Contains(m.inKernel.closes, fromListed) || slices.Contains(m.inKernel.closes, unnamed)
		if m.session = false; !foreseen && !goesBack && !slices.Contains(m.forced, w) {
			m.failf("%s cuts an SSH connection", w.name)
		}
	}
	if slices.Contains(m.undone, w) {
		m.failf("%s is enforced again after its trial was undone", w.name)
	}
	if m.inKernel = w; !slices.ContainsFunc(m.tried, said) {
		m.endTrial()
		m.mayBoot(next)
	} else if slices.Contains(m.wanted, w) {
		m.mayBoot(next)
	}
}

func (m *model) mayBoot(rs *policy.Ruleset) {
	if m.bootable != nil {
		m.bootable = append(m.bootable, m.digestOf(rs))
	}
}

func (m *model) endTrial() {
	if len(m.tried) > 0 && m.bootable != nil && m.tried[len(m.tried)-1] == m.inFile && m.inFile != m.wayBack && !slices.Contains(m.wanted, m.inFile) {
		m.undone = append(m.undone, m.inFile)
	}
	m.tried = nil
}

func (m *model) step() {
	m.now.Uptime += time.Second
	if m.life = 0; m.oneIn(6) {
		m.life = 1 + m.random.IntN(6)
	}
	toggle := func(name string, flag *bool) func() {
		return func() {
			*flag = !*flag && m.oneIn(2)
			m.logf("%s: %t", name, *flag)
		}
	}
	steps := []func(){
		m.editFile, m.editFile, m.editZone, m.breakFile, m.reload, m.toggleDaemon, m.toggleDaemon,
		m.apply, m.apply, m.apply, m.apply, m.confirm, m.confirm, m.rollback, m.wait, m.reboot, m.loseState,
		toggle("the API is down", &m.apiDown), toggle("no pod range", &m.noPodRange), toggle("no Node", &m.noNode), toggle("a node joins", &m.grew),
		toggle("the lists are down", &m.listsDown), toggle("no Services", &m.noServices), m.logIn,
		toggle("the kernel refuses", &m.refuses), toggle("the disk is full", &m.full), toggle("the disk is read-only", &m.readOnly),
	}
	m.run(steps[m.random.IntN(len(steps))])
	m.run(m.pass)
	m.life = 0
	m.runTimers()
}

// run survives the death of the process that it runs.
func (m *model) run(step func()) {
	defer func() {
		if reason := recover(); reason == (killed{}) {
			m.logf("  killed")
			m.daemon, m.behind = nil, true
		} else if reason != nil {
			panic(reason)
		}
	}()
	step()
}

func (m *model) pass() {
	if m.daemon == nil {
		return
	}
	for range 2 {
		m.gather(m.daemon, m.file)
		_ = m.daemon.pass()
	}
	m.settled(m.daemon)
}

// settled is for a process that has finished: if it could save what the kernel holds for good, a boot must restore just that.
func (m *model) settled(r *reconciler) {
	m.behind = r.saveErr != nil || r.unknown != nil
	if !m.behind && len(m.tried) == 0 && r.Trial == nil && r.Good != nil && r.holds(r.Good) {
		m.bootable = []string{m.digest()}
	}
}

func (m *model) runTimers() {
	for id, trial := range m.timers {
		if m.daemon != nil || m.now.Until(trial.Deadline) > 0 {
			continue
		}
		m.logf("the timer of %s fires", id)
		if r := m.start(trial); r.Trial != nil && r.Trial.ID == id {
			if _, err := r.rollback(); err != nil {
				continue
			}
			m.settled(r)
		}
		delete(m.timers, id)
	}
}

func (m *model) entitle(w *word) {
	m.entitled, m.entitledAtBoot = append(m.entitled, w), append(m.entitledAtBoot, w)
}

func (m *model) write(w *word) {
	m.files[daemonsFile], m.inFile, m.written = w.text, w, m.wallClock()
	m.readFile(true)
}

func (m *model) readFile(renewed bool) {
	request, err := m.request(daemonsFile)
	m.file = &members.File{Request: request, Err: err, Written: m.written, Touched: m.written, Renewed: renewed || m.file != nil && m.file.Renewed}
}

func (m *model) editFile() {
	m.logf("the daemon's file is edited")
	m.write(m.newWord())
	m.entitle(m.inFile)
}

func (m *model) logIn() {
	m.session = !m.session && !cutsSession(m.ruleset)
	m.logf("an SSH connection is open: %t", m.session)
}

func (m *model) breakFile() {
	m.logf("the daemon's file is broken")
	m.write(&word{name: "broken", text: "rules: ["})
}

func (m *model) editZone() {
	m.logf("the zone file is edited")
	m.files[zoneFile] = fmt.Sprint("192.0.2.", m.random.IntN(3))
	// Only a write of the policy file is a word on the policy, unless the policy in force came from there.
	if m.readFile(false); m.inFile == m.inKernel {
		m.entitle(m.inFile)
	}
}

func (m *model) reload() {
	if m.daemon != nil {
		m.logf("SIGHUP")
		m.readFile(true)
		m.entitle(m.inFile)
	}
}

func (m *model) toggleDaemon() {
	if m.daemon != nil {
		m.logf("the daemon stops")
		m.daemon = nil
		return
	}
	m.logf("the daemon starts")
	m.file = nil
	m.readFile(false)
	m.daemon = m.start(nil)
	m.daemon.becomeDaemon(config.Source{Path: daemonsFile})
}

// inCharge returns the reconciler that a command talks to.
func (m *model) inCharge() *reconciler {
	if m.daemon != nil {
		return m.daemon
	}
	return m.start(nil)
}

func (m *model) apply() {
	w, path, options := m.inFile, daemonsFile, Options{Force: m.oneIn(6)}
	if m.oneIn(2) {
		options.ConfirmWithin, options.TrialID = 10*time.Second, fmt.Sprint("t", len(m.log))
	}
	if m.oneIn(2) && (m.daemon == nil || options.ConfirmWithin > 0) {
		w, path = m.newWord(), otherFile
		m.files[otherFile] = w.text
	}
	request, err := m.request(path)
	if err != nil {
		return
	}
	m.logf("apply %s from %s, %+v", w.name, path, options)
	r, file := m.inCharge(), (*members.File)(nil)
	if m.daemon != nil {
		request.Path, options.target, file = daemonsFile, daemonsFile, m.file
	}
	m.gather(r, file, request.Policy)
	dryRun, before := options, m.fake
	dryRun.DryRun = true
	foreseen, refusal := r.apply(request, dryRun)
	if m.ruleset != before.ruleset || m.stored != before.stored {
		m.failf("a dry run changed something")
	}
	if refusal != nil {
		if _, err := r.apply(request, options); err == nil {
			m.failf("a dry run refuses what apply does: %v", refusal)
		}
		m.logf("  refused: %v", refusal)
		return
	}
	m.carryOut(r, w, request, options, foreseen)
}

func (m *model) carryOut(r *reconciler, w *word, request *config.Request, options Options, foreseen Outcome) {
	before := *m
	m.entitle(w)
	if m.undone = slices.DeleteFunc(slices.Clone(m.undone), func(other *word) bool { return other == w }); options.Force {
		m.forced = append(m.forced, w)
	}
	if !foreseen.OnTrial {
		m.tried = slices.DeleteFunc(slices.Clone(m.tried), func(other *word) bool { return other == w })
		m.mayBoot(m.ruleset)
	} else if m.tried = append(m.tried, w); len(m.tried) == 1 {
		m.wayBack = m.wordOf(r.Good)
	}
	// The timer runs before the change, and learns of the trial from its record.
	defer func() {
		loaded, _ := m.Load()
		recorded := loaded.Trial != nil && loaded.Trial.ID == options.TrialID
		if recorded {
			m.timers[options.TrialID] = loaded.Trial
		}
		begun := m.inKernel == w || m.inKernel == noGuard && w.mode == policy.Disabled || recorded && len(before.tried) > 0
		if foreseen.OnTrial && !begun {
			m.tried = before.tried
		}
	}()
	out, err := r.apply(request, options)
	m.logf("  %v", err)
	switch inKernel := r.enforced != nil && r.enforced.Same(request) && r.holds(r.enforced); {
	case err == nil && out.Changed != foreseen.Changed:
		m.failf("a dry run foresaw changed: %t", foreseen.Changed)
	case foreseen.OnTrial && err != nil:
		m.tried = before.tried
	case foreseen.OnTrial:
	case inKernel && r.Trial == nil && !stillOnTrial(err):
		m.saidForGood(r, w)
	default:
		m.tried = before.tried
	}
}

func (m *model) wordOf(revision *state.Revision) *word {
	if revision == nil || revision.Disabled() {
		return noGuard
	}
	return m.words[revision.Ruleset.Rules[0].Name]
}

func (m *model) saidForGood(r *reconciler, w *word) {
	m.tried = slices.DeleteFunc(m.tried, func(other *word) bool { return other == w })
	m.endTrial()
	m.mayBoot(m.ruleset)
	if m.entitled = []*word{w}; r.saveErr == nil {
		m.entitledAtBoot = []*word{w}
	} else if m.written.After(m.loadedAt) {
		// The command failed, and left no mark in the kernel either.
		m.entitle(m.inFile)
	}
	m.settled(r)
}

func (m *model) confirm() {
	r := m.inCharge()
	out, err := r.confirm(true)
	if m.logf("confirm: %t, %v", out.Changed, err); err != nil || !out.Changed {
		return
	}
	if len(m.tried) == 0 {
		m.failf("a trial that is over can be confirmed")
	}
	var w *word
	for _, tried := range m.tried {
		if tried.text == string(out.Text) {
			w = tried
		}
	}
	if out.Target != "" {
		m.write(w)
		m.entitle(w)
	}
	// Until the command has finished, either may stay.
	m.mayBoot(m.ruleset)
	m.entitle(w)
	m.wanted = append(m.wanted, w)
	if _, err := r.confirm(false); !stillOnTrial(err) {
		m.saidForGood(r, w)
	}
}

func stillOnTrial(err error) bool {
	return err != nil && strings.Contains(err.Error(), "still on trial")
}

func (m *model) rollback() {
	r := m.inCharge()
	out, err := r.rollback()
	if m.logf("rollback: %t, %v", out.Changed, err); out.Changed {
		m.endTrial()
		m.settled(r)
	}
}

func (m *model) wait() {
	m.logf("time passes")
	m.now.Uptime += time.Minute
	watched := len(m.timers) > 0 && m.daemon == nil || m.daemon != nil && m.daemon.Trial != nil
	m.life = 0
	m.pass()
	m.runTimers()
	if watched && !m.refuses && !m.behind && slices.Contains(m.tried, m.inKernel) && m.inKernel != m.wayBack && m.stored.Trial != nil {
		m.failf("the trial of %s is not undone", m.inKernel.name)
	}
}

func (m *model) loseState() {
	if !m.oneIn(3) {
		return
	}
	m.logf("the state is lost")
	m.stored, m.bootable, m.undone, m.behind = state.State{}, nil, nil, true
	m.entitledAtBoot = append(m.entitledAtBoot, m.inFile)
}

func (m *model) reboot() {
	m.logf("reboot")
	m.endTrial()
	m.now.Boot, m.session = m.now.Boot+"+", false
	m.ruleset, m.inKernel, m.daemon, m.refuses, m.life, m.entitled = nil, noGuard, nil, false, 0, slices.Clone(m.entitledAtBoot)
	clear(m.timers)
	bootable := m.bootable
	r := m.start(nil)
	_, _ = r.restore(false, func() (*config.Request, error) { return m.request(daemonsFile) })
	if bootable != nil && !slices.Contains(bootable, m.digest()) {
		m.failf("the boot restored %s, which is not what was last enforced for good", m.inKernel.name)
	}
	m.bootable, m.behind = []string{m.digest()}, false
}

// recover shows that nothing is held for ever: once all is well, the daemon enforces a new file.
func (m *model) recover() {
	m.apiDown, m.noPodRange, m.noNode, m.refuses, m.full, m.readOnly = false, false, false, false, false, false
	m.listsDown, m.noServices, m.session = false, false, false
	if m.now.Uptime += time.Hour; m.daemon == nil {
		m.toggleDaemon()
	}
	m.editFile()
	m.pass()
	m.reboot()
	for _, port := range modelPorts {
		if drops(m.ruleset, port) != slices.Contains(m.inFile.closes, port) {
			m.failf("port %d is not as %s says", port, m.inFile.name)
		}
	}
}
