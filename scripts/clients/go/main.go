// Checks go-redis against three members, whose ports are the arguments.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/redis/go-redis/v9"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

func expect(actual any, expected string) {
	if fmt.Sprint(actual) != expected {
		log.Panicf("got %v, expected %v", actual, expected)
	}
}

func main() {
	ctx := context.Background()
	address := func(member int) string { return "127.0.0.1:" + os.Args[1+member] }
	writer := redis.NewClient(&redis.Options{Addr: address(0), DB: 1})
	reader := redis.NewClient(&redis.Options{Addr: address(1), DB: 1})
	listener := redis.NewFailoverClient(
		&redis.FailoverOptions{MasterName: "mymaster", SentinelAddrs: []string{address(2)}})

	must(writer.TxPipelined(ctx, func(pipe redis.Pipeliner) error {
		pipe.HSet(ctx, "user", "name", "Ada")
		pipe.ZAdd(ctx, "ranks", redis.Z{Score: 1.5, Member: "Ada"})
		return pipe.XGroupCreateMkStream(ctx, "events", "group", "$").Err()
	}))
	expect(must(reader.HGetAll(ctx, "user").Result()), "map[name:Ada]")
	expect(must(reader.ZRangeWithScores(ctx, "ranks", 0, -1).Result()), "[{1.5 Ada}]")

	script := redis.NewScript("return redis.call('incrby', KEYS[1], ARGV[1])")
	expect(must(script.Run(ctx, writer, []string{"count"}, 7).Result()), "7")

	go writer.XAdd(ctx, &redis.XAddArgs{Stream: "events", ID: "1-1", Values: []string{"a", "b"}})
	read := redis.XReadGroupArgs{Group: "group", Consumer: "one", Streams: []string{"events", ">"}}
	expect(must(reader.XReadGroup(ctx, &read).Result())[0].Messages[0].Values, "map[a:b]")
	expect(must(reader.XInfoStreamFull(ctx, "events", 0).Result()).Groups[0].PelCount, "1")

	subscription := listener.Subscribe(ctx, "news")
	must(subscription.Receive(ctx))
	expect(must(writer.Publish(ctx, "news", "hello").Result()), "1")
	expect(must(subscription.ReceiveMessage(ctx)).Payload, "hello")

	expect(must(reader.Command(ctx).Result())["zadd"].FirstKeyPos, "1")
	expect(must(reader.ClientInfo(ctx).Result()).DB, "1")
}
