// Takes calls as JSON, and makes them over gRPC on a connection of etcd's Go client. So a script can
// make any call, also one that the client's methods would not let it spell.
//
// Usage: [BRIDGE_COMPRESSES=1] bridge OWN_PORT SERVER_PORT
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync/atomic"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	wire "go.etcd.io/etcd/api/v3/etcdserverpb"
	services "go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	etcd "go.etcd.io/etcd/client/v3"
	election "go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb/gw"
	lock "go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb/gw"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

var calls atomic.Int64

func compressEverySecond(ctx context.Context, method string, request, reply any, connection *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if calls.Add(1)%2 == 0 && os.Getenv("BRIDGE_COMPRESSES") != "" {
		options = append(options, grpc.UseCompressor(gzip.Name))
	}
	return invoke(ctx, method, request, reply, connection, options...)
}

// etcd's gateway has no route for RangeStream. This one answers with the parts merged, as clients merge them.
func serveRangeStream(mux *runtime.ServeMux, kv wire.KVClient) runtime.HandlerFunc {
	return func(out http.ResponseWriter, in *http.Request, _ map[string]string) {
		_, json := runtime.MarshalerForRequest(mux, in)
		ctx, err := runtime.AnnotateContext(in.Context(), mux, in, "RangeStream")
		check(err)
		var request wire.RangeRequest
		check(json.NewDecoder(in.Body).Decode(&request))
		if whole, err := mergeRangeStream(ctx, kv, &request); err != nil {
			runtime.HTTPError(ctx, mux, json, out, in, err)
		} else {
			runtime.ForwardResponseMessage(ctx, mux, json, out, in, whole)
		}
	}
}

func mergeRangeStream(ctx context.Context, kv wire.KVClient, request *wire.RangeRequest) (*wire.RangeResponse, error) {
	stream, err := kv.RangeStream(ctx, request)
	whole := &wire.RangeResponse{}
	for err == nil {
		var part *wire.RangeStreamResponse
		if part, err = stream.Recv(); err == nil {
			proto.Merge(whole, part.RangeResponse)
		}
	}
	if errors.Is(err, io.EOF) {
		return whole, nil
	}
	return nil, err
}

func main() {
	ctx := context.Background()
	client, err := etcd.New(etcd.Config{
		Endpoints: []string{"127.0.0.1:" + os.Args[2]},
		Logger:    zap.NewNop(),
		// A refusal is compared, and not tried again.
		MaxUnaryRetries: 1,
		DialOptions:     []grpc.DialOption{grpc.WithChainUnaryInterceptor(compressEverySecond)},
	})
	check(err)
	mux := runtime.NewServeMux(runtime.WithMarshalerOption(runtime.MIMEWildcard, &runtime.JSONPb{
		MarshalOptions: protojson.MarshalOptions{UseProtoNames: true},
	}))
	for _, register := range []func(context.Context, *runtime.ServeMux, *grpc.ClientConn) error{
		services.RegisterKVHandler,
		services.RegisterWatchHandler,
		services.RegisterLeaseHandler,
		services.RegisterClusterHandler,
		services.RegisterMaintenanceHandler,
		services.RegisterAuthHandler,
		lock.RegisterLockHandler,
		election.RegisterElectionHandler,
	} {
		check(register(ctx, mux, client.ActiveConnection()))
	}
	kv := wire.NewKVClient(client.ActiveConnection())
	check(mux.HandlePath("POST", "/v3/kv/rangestream", serveRangeStream(mux, kv)))

	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	check(err)
	fmt.Println("listening")
	check(http.Serve(listener, http.HandlerFunc(func(out http.ResponseWriter, in *http.Request) {
		// A watch is answered while its later requests are still being read.
		check(http.NewResponseController(out).EnableFullDuplex())
		mux.ServeHTTP(out, in)
	})))
}
