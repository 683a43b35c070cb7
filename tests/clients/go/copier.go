package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// The `copy` of a client program.
func copier(options []kgo.Opt, topic, group string) error {
	options = append(options, kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic), kgo.DefaultProduceTopic("copies"))
	options = append(options, kgo.TransactionalID("copier"), kgo.TransactionTimeout(10*time.Minute))
	session, err := kgo.NewGroupTransactSession(options...)
	if err != nil {
		return err
	}
	defer session.Close()

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch err := obey(session, lines.Text()); {
		case err == nil:
			fmt.Println("ok")
		case errors.Is(err, kerr.ProducerFenced), errors.Is(err, kerr.InvalidProducerEpoch):
			fmt.Println("fenced")
		default:
			return err
		}
	}
	return nil
}

func obey(session *kgo.GroupTransactSession, order string) error {
	ctx := context.Background()
	count, err := strconv.Atoi(order)
	if err != nil {
		wanted := order == "commit"
		committed, err := session.End(ctx, kgo.TransactionEndTry(wanted))
		if err == nil && committed != wanted {
			return errors.New("aborted in place of a commit")
		}
		return err
	}
	if err := session.Begin(); err != nil {
		return err
	}
	var copies []*kgo.Record
	for len(copies) < count {
		fetches := session.PollRecords(ctx, count-len(copies))
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) { copies = append(copies, kgo.KeySliceRecord(record.Key, record.Value)) })
	}
	return session.ProduceSync(ctx, copies...).FirstErr()
}
