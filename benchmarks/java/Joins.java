import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Adds members to a group on the consumer protocol; ../joins.py says what it takes and prints. */
final class Joins {
    /** The default time between heartbeats. */
    private static final int HEARTBEAT_MS = 5000;

    private final String brokers;
    private final String topic;
    private final int partitions;
    private final List<Member> members = new ArrayList<>();
    private final Map<TopicPartition, Member> owners = new ConcurrentHashMap<>();
    private volatile long lastChange;

    private Joins(String brokers, String topic, int partitions) {
        this.brokers = brokers;
        this.topic = topic;
        this.partitions = partitions;
    }

    public static void main(String[] args) throws ExecutionException, InterruptedException {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        var group = new Joins(args[0], args[1], Integer.parseInt(args[2]));
        group.fill();
        int size = Integer.parseInt(args[3]);
        while (group.members.size() < size) {
            group.add();
            // Members that started together would report together, which those of a real group do not.
            Thread.sleep(HEARTBEAT_MS / size);
        }
        var dice = new Random(0);
        for (int joins = Integer.parseInt(args[4]); joins > 0; joins--) {
            group.settle();
            Thread.sleep(dice.nextInt(1000));
            System.out.println(group.add().nanosToFirstRecord.get());
        }
        Runtime.getRuntime().halt(0);
    }

    /** Nothing is ever committed, so each partition has a record for whoever gets it. */
    private void fill() throws ExecutionException, InterruptedException {
        Map<String, Object> settings = Map.of("bootstrap.servers", brokers);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            var sends = IntStream.range(0, partitions)
                    .mapToObj(partition -> producer.send(new ProducerRecord<>(topic, partition, "key", "value")))
                    .toList();
            for (var send : sends) {
                send.get();
            }
        }
    }

    private Member add() {
        var member = new Member();
        members.add(member);
        new Thread(member::read).start();
        return member;
    }

    /** Waits until the shares are even, and every member has reported since the last change. */
    private void settle() throws InterruptedException {
        while (owners.size() < partitions
                || members.stream().anyMatch(member -> member.share.size() < partitions / members.size())
                || Duration.ofNanos(System.nanoTime() - lastChange).toMillis() < HEARTBEAT_MS) {
            Thread.sleep(100);
        }
    }

    private final class Member implements ConsumerRebalanceListener {
        final Set<TopicPartition> share = ConcurrentHashMap.newKeySet();
        final CompletableFuture<Long> nanosToFirstRecord = new CompletableFuture<>();

        void read() {
            Map<String, Object> settings = Map.of(
                    "bootstrap.servers", brokers,
                    "group.id", topic,
                    "group.protocol", "consumer",
                    "auto.offset.reset", "earliest",
                    "enable.auto.commit", false);
            try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
                long began = System.nanoTime();
                consumer.subscribe(List.of(topic), this);
                while (true) {
                    if (!consumer.poll(Duration.ofSeconds(1)).isEmpty()) {
                        nanosToFirstRecord.complete(System.nanoTime() - began);
                    }
                }
            }
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> assigned) {
            lastChange = System.nanoTime();
            for (var partition : assigned) {
                if (owners.put(partition, this) != null) {
                    throw new IllegalStateException(partition + " has two owners");
                }
            }
            share.addAll(assigned);
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> revoked) {
            lastChange = System.nanoTime();
            share.removeAll(revoked);
            revoked.forEach(owners::remove);
        }
    }
}
