import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.InvalidProducerEpochException;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.serialization.StringSerializer;

/** The `copy` of a client program. */
record Copier(KafkaConsumer<String, String> consumer, KafkaProducer<String, String> producer) {
    static void run(String bootstrap, String topic, String group, List<String> settings) {
        var reading = new ArrayList<>(settings);
        reading.addAll(List.of("enable.auto.commit=false", "max.poll.records=1"));
        Map<String, Object> writing =
                Map.of("bootstrap.servers", bootstrap, "transactional.id", "copier", "transaction.timeout.ms", 600_000);
        try (var consumer = Client.consumer(bootstrap, group, reading);
                var producer = new KafkaProducer<>(writing, new StringSerializer(), new StringSerializer())) {
            consumer.subscribe(List.of(topic));
            producer.initTransactions();
            Client.input().map(new Copier(consumer, producer)::obey).forEach(System.out::println);
        }
    }

    private String obey(String order) {
        try {
            switch (order) {
                case "commit" -> {
                    sendOffsets();
                    producer.commitTransaction();
                }
                case "abort" -> {
                    sendOffsets();
                    producer.abortTransaction();
                    consumer.committed(consumer.assignment()).forEach(consumer::seek);
                }
                default -> copy(Integer.parseInt(order));
            }
            return "ok";
        } catch (ProducerFencedException | InvalidProducerEpochException fenced) {
            return "fenced";
        }
    }

    private void copy(int count) {
        producer.beginTransaction();
        while (count > 0) {
            for (var record : consumer.poll(Duration.ofSeconds(1))) {
                producer.send(new ProducerRecord<>("copies", record.key(), record.value()));
                count--;
            }
        }
        producer.flush();
    }

    private void sendOffsets() {
        var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
        consumer.assignment().forEach(each -> offsets.put(each, new OffsetAndMetadata(consumer.position(each))));
        producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
    }
}
