// Checks etcd's own Go client against three members, whose ports are the arguments.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"

	wire "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcd "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	health "google.golang.org/grpc/health/grpc_health_v1"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func expect(actual any, expected string) {
	if fmt.Sprint(actual) != expected {
		log.Panicf("got %v, expected %v", actual, expected)
	}
}

// HTTP/2 libraries take thousands of small unread frames for an attack, and close the connection.
func checkBursts(ctx context.Context, client *etcd.Client) {
	const calls = 20_000
	lease := must(client.Grant(ctx, 600)).ID
	refreshes := must(wire.NewLeaseClient(client.ActiveConnection()).LeaseKeepAlive(ctx))
	var group sync.WaitGroup
	group.Go(func() {
		for range calls {
			check(refreshes.Send(&wire.LeaseKeepAliveRequest{ID: int64(lease)}))
		}
	})
	for range calls {
		expect(must(refreshes.Recv()).TTL, "600")
	}
	for range calls {
		group.Go(func() { must(client.Put(ctx, "burst", "")) })
	}
	group.Wait()
	expect(must(client.Get(ctx, "burst")).Kvs[0].Version, strconv.Itoa(calls))
}

// A watch stream ends when one of its watchers loses its rights. The client must resume the others.
// This leaves authentication on.
func checkNarrowedWatch(ctx context.Context, client *etcd.Client) {
	for _, name := range []string{"root", "ann"} {
		// Other checks may have left a user or a role of this name.
		_, _ = client.UserDelete(ctx, name)
		_, _ = client.RoleDelete(ctx, name)
		must(client.UserAdd(ctx, name, name))
		must(client.RoleAdd(ctx, name))
		must(client.UserGrantRole(ctx, name, name))
	}
	for _, key := range []string{"kept", "lost"} {
		must(client.RoleGrantPermission(ctx, "ann", key, "", etcd.PermissionType(etcd.PermRead)))
	}
	must(client.AuthEnable(ctx))
	logIn := func(name string) *etcd.Client {
		return must(etcd.New(etcd.Config{Endpoints: client.Endpoints(), Username: name, Password: name}))
	}
	root, ann := logIn("root"), logIn("ann")
	kept, lost := ann.Watch(ctx, "kept"), ann.Watch(ctx, "lost")
	must(root.RoleRevokePermission(ctx, "ann", "lost", ""))
	must(root.Put(ctx, "lost", "secret"))
	must(root.Put(ctx, "kept", "public"))
	expect(string((<-kept).Events[0].Kv.Value), "public")
	refusal := <-lost
	expect(refusal.Err(), "rpc error: code = PermissionDenied desc = etcdserver: permission denied")
}

func main() {
	ctx := etcd.WithRequireLeader(context.Background())
	var sessions []*concurrency.Session
	for _, port := range os.Args[1:] {
		client := must(etcd.New(etcd.Config{Endpoints: []string{"127.0.0.1:" + port}}))
		sessions = append(sessions, must(concurrency.NewSession(client)))
	}

	client := sessions[0].Client()
	doctor := health.NewHealthClient(client.ActiveConnection())
	expect(must(doctor.Check(ctx, &health.HealthCheckRequest{})).Status, "SERVING")
	expect(must(must(doctor.Watch(ctx, &health.HealthCheckRequest{})).Recv()).Status, "SERVING")

	checkBursts(ctx, client)

	must(client.Put(ctx, "guarded", "0"))
	var group sync.WaitGroup
	for _, session := range sessions {
		group.Go(func() {
			for range 30 {
				mutex := concurrency.NewMutex(session, "mutex")
				check(mutex.Lock(ctx))
				old := must(strconv.Atoi(string(must(session.Client().Get(ctx, "guarded")).Kvs[0].Value)))
				must(session.Client().Put(ctx, "guarded", strconv.Itoa(old+1)))
				check(mutex.Unlock(ctx))
			}
		})
	}
	group.Wait()
	expect(string(must(client.Get(ctx, "guarded")).Kvs[0].Value), "90")

	election := func(member int) *concurrency.Election {
		return concurrency.NewElection(sessions[member], "election")
	}
	check(election(1).Campaign(ctx, "first"))
	leaders := election(0).Observe(ctx)
	expect(string((<-leaders).Kvs[0].Value), "first")
	group.Go(func() { check(election(2).Campaign(ctx, "second")) })
	check(sessions[1].Close())
	group.Wait()
	expect(string((<-leaders).Kvs[0].Value), "second")

	checkNarrowedWatch(ctx, client)
}
