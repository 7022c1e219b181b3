package uninstall

import (
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// A DaemonSet that was deleted by hand has left its guards behind, so that is no success either.
func TestARefusalIsAnErrorInTheServersWords(t *testing.T) {
	for _, status := range []int{http.StatusForbidden, http.StatusNotFound} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"kind": "Status", "message": "the cause"}`, status)
		}))
		set := DaemonSet{API: &API{client: server.Client(), url: server.URL}, Namespace: "system", Name: "guard"}
		_, err := set.CleanUp(t.Context(), time.Minute, io.Discard)
		server.Close()
		if err == nil || !strings.Contains(err.Error(), "system/guard") || !strings.Contains(err.Error(), "the cause") {
			t.Errorf("after status %d: %v", status, err)
		}
	}
}

func TestAMissingKubeconfigIsNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "absent")
	if _, err := Connect(path); err == nil || !strings.Contains(err.Error(), path) {
		t.Errorf("got %v", err)
	}
}
