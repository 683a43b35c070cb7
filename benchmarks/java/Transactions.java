import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Commits transactions with Kafka's own client; ../transactions.py says what it takes and prints. */
record Transactions(String brokers, String topic, int partitions, int records, byte[] value) {
    public static void main(String[] args) throws InterruptedException {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        var numbers = Arrays.stream(args).skip(2).mapToInt(Integer::parseInt).toArray();
        var load = new Transactions(args[0], args[1], numbers[0], numbers[2], new byte[numbers[3]]);
        load.run(numbers[1], numbers[4], numbers[5]);
    }

    private void run(int producers, int warmupMilliseconds, int milliseconds) throws InterruptedException {
        var started = new CountDownLatch(producers);
        var committed = new AtomicLong();
        var isOver = new AtomicBoolean();
        var counts = new int[producers];
        var threads = new ArrayList<Thread>();
        while (threads.size() < producers) {
            int producer = threads.size();
            threads.add(new Thread(() -> {
                Map<String, Object> settings =
                        Map.of("bootstrap.servers", brokers, "transactional.id", topic + "-" + producer);
                try (var client = new KafkaProducer<>(settings, new StringSerializer(), new ByteArraySerializer())) {
                    client.initTransactions();
                    while (!isOver.get()) {
                        transact(client, producer, counts[producer]);
                        committed.incrementAndGet();
                        if (++counts[producer] == 1) {
                            started.countDown();
                        }
                    }
                }
            }));
        }
        threads.forEach(Thread::start);
        started.await();
        long origin = System.nanoTime();
        for (int pause : List.of(warmupMilliseconds, milliseconds)) {
            Thread.sleep(pause);
            System.out.println((System.nanoTime() - origin) + " " + committed.get());
        }
        isOver.set(true);
        for (var thread : threads) {
            thread.join();
        }
        Arrays.stream(counts).forEach(System.out::println);
    }

    private void transact(KafkaProducer<String, byte[]> client, int producer, int serial) {
        var key = producer + " " + serial;
        client.beginTransaction();
        for (int index = 0; index < records; index++) {
            client.send(new ProducerRecord<>(topic, (producer + serial + index) % partitions, key, value));
        }
        client.commitTransaction();
    }
}
