package controller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"portguard/internal/members"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
	"portguard/internal/rollout"
)

type fixedFile struct{ *members.File }

func (f *fixedFile) Supply(_ context.Context, in *members.Inputs) { in.File = f.File }

func TestASelectorLingersAfterItLeavesAGoodFile(t *testing.T) {
	picking := func(selector string) *members.File {
		text := "{version: 1, kubernetes: {enabled: true}, zones: {z: {fromNodes: " + selector + "}}, rules: [{name: r, ports: [1], allow: [z]}]}"
		return &members.File{Request: &config.Request{Policy: policytest.MustParse(t, text, nil)}}
	}
	file, second := new(fixedFile), picking("second")
	p := policies{file: file, rollouts: new(rollout.Controller), log: slog.New(slog.DiscardHandler)}
	now, published := time.Now(), publication.Selectors{FromNodes: []string{"found"}}
	for i, step := range []struct {
		after time.Duration
		file  *members.File
		want  string
	}{
		{time.Hour, nil, "[found]"},
		{time.Hour, picking("first"), "[first found]"},
		{time.Hour, &members.File{Err: errors.New("broken")}, "[first found]"},
		{time.Hour, second, "[first found second]"},
		{lingerTime - time.Second, second, "[first found second]"},
		{time.Second, second, "[second]"},
	} {
		now, file.File = now.Add(step.after), step.file
		if published = p.needs(t.Context(), published, now).Selectors; fmt.Sprint(published.FromNodes) != step.want {
			t.Errorf("step %d: got %v, want %s", i, published.FromNodes, step.want)
		}
	}
}
