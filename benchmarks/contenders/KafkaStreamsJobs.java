import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import java.util.function.ToLongFunction;
import org.apache.kafka.clients.consumer.ConsumerInterceptor;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.SlidingWindows;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.kstream.TimeWindowedKStream;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;

/** The jobs of jobs.py on one stream thread, at least once. It takes JSON, and prints its figures as JSON. */
public class KafkaStreamsJobs {
    public record Order(long id, String customer, long amount, String currency, String status) {
        long orderedAt() {
            return FIRST_MS + 10 * id;
        }

        long paidAt() {
            return orderedAt() + 20_000 + amount % 1000;
        }
    }

    public record Receipt(long order, long payment, long cents) {}

    public record Invoice(long order, String customer, long cents) {}

    public record Total(long start, long end, long value) {}

    static final long WINDOW_MS = 50_000, FIRST_MS = 1_700_000_000_000L;
    static final Duration JOIN = Duration.ofMinutes(1), SLIDING = Duration.ofMinutes(5), GRACE = Duration.ofMinutes(2);
    static final ObjectMapper JSON = new ObjectMapper();
    static final ObjectReader ORDERS = JSON.readerFor(Order.class);
    static final Serde<Order> ORDER = Serdes.serdeFrom((topic, order) -> write(order), (topic, data) -> read(data));

    static volatile Span span;

    /** From the first record until the commit that covers the last. */
    static class Span {
        final long events;
        final Map<TopicPartition, Long> positions = new HashMap<>();
        final CompletableFuture<Map<String, Number>> figures = new CompletableFuture<>();
        long seen, cpu, wall;

        Span(long events) {
            this.events = events;
        }

        void start() {
            cpu = cpuNanos();
            wall = System.nanoTime();
        }

        void stop() {
            figures.complete(Map.of(
                    "events", events,
                    "per_cpu_second", events * 1e9 / (cpuNanos() - cpu),
                    "per_second", events * 1e9 / (System.nanoTime() - wall)));
        }
    }

    static class Counting<V> extends ContextualFixedKeyProcessor<Bytes, V, V> {
        final Span own = span;

        @Override
        public void process(FixedKeyRecord<Bytes, V> record) {
            if (++own.seen == 1) own.start();
            context().forward(record);
            if (own.seen == own.events) context().commit(); // or it would wait out its interval
        }
    }

    /** Offsets are committed once all output has been acknowledged. */
    public static class Commits implements ConsumerInterceptor<byte[], byte[]> {
        final Span own = span;

        @Override
        public void onCommit(Map<TopicPartition, OffsetAndMetadata> offsets) {
            offsets.forEach((partition, at) -> own.positions.put(partition, at.offset()));
            if (own.positions.values().stream().mapToLong(at -> at).sum() == own.events) own.stop();
        }

        @Override
        public ConsumerRecords<byte[], byte[]> onConsume(ConsumerRecords<byte[], byte[]> records) {
            return records;
        }

        @Override
        public void configure(Map<String, ?> settings) {}

        @Override
        public void close() {}
    }

    static KStream<Bytes, Order> dated(StreamsBuilder builder, String topic, ToLongFunction<Order> time) {
        var orders = Consumed.with(Serdes.Bytes(), ORDER);
        return builder.stream(topic, orders.withTimestampExtractor((each, latest) -> time.applyAsLong((Order) each.value())))
                .processValues(() -> new Counting<Order>());
    }

    static KStream<Bytes, byte[]> totals(TimeWindowedKStream<Bytes, Order> windows) {
        return windows.aggregate(
                        () -> 0L,
                        (key, order, total) -> total + order.amount(),
                        Materialized.with(Serdes.Bytes(), Serdes.Long()))
                .toStream()
                .map((at, total) ->
                        KeyValue.pair(at.key(), write(new Total(at.window().start(), at.window().end(), total))));
    }

    static Topology topology(String job, String input, String output) {
        var builder = new StreamsBuilder();
        var orders = Consumed.with(Serdes.Bytes(), ORDER);
        KStream<Bytes, byte[]> results = switch (job) {
            case "map" -> builder.stream(input, orders)
                    .processValues(() -> new Counting<Order>())
                    .filter((key, order) -> order.amount() >= 50_000)
                    .mapValues(order -> write(new Invoice(order.id(), order.customer(), order.amount() * 100)));
            case "count" -> builder.stream(input, Consumed.with(Serdes.Bytes(), Serdes.ByteArray()))
                    .processValues(() -> new Counting<byte[]>())
                    .groupByKey()
                    .count(Materialized.with(Serdes.Bytes(), Serdes.Long()))
                    .toStream()
                    .mapValues(count -> count.toString().getBytes());
            case "window" -> totals(dated(builder, input, order -> FIRST_MS + order.id())
                    .groupByKey()
                    .windowedBy(TimeWindows.ofSizeWithNoGrace(Duration.ofMillis(WINDOW_MS))));
            case "sliding" -> totals(dated(builder, input, Order::orderedAt)
                    .groupByKey()
                    .windowedBy(SlidingWindows.ofTimeDifferenceAndGrace(SLIDING, GRACE)));
            case "join" -> dated(builder, input, Order::orderedAt)
                    .join(
                            dated(builder, input + "-payments", Order::paidAt),
                            (order, payment) -> write(new Receipt(order.id(), payment.id(), payment.amount() * 100)),
                            JoinWindows.ofTimeDifferenceAndGrace(JOIN, GRACE).before(Duration.ZERO),
                            StreamJoined.with(Serdes.Bytes(), ORDER, ORDER));
            default -> throw new IllegalArgumentException("no job is called " + job);
        };
        results.to(output, Produced.with(Serdes.Bytes(), Serdes.ByteArray()));
        return builder.build();
    }

    static Map<String, Number> run(JsonNode given, String application, String output) {
        JsonNode source = given.get("source");
        int inputs = given.get("job").asText().equals("join") ? 2 : 1;
        span = new Span(inputs * source.get("partitions").asLong() * source.get("per_partition").asLong());
        var settings = new Properties();
        given.get("settings").properties().forEach(each -> settings.put(each.getKey(), each.getValue().asText()));
        settings.putAll(Map.of(
                "application.id", application,
                "bootstrap.servers", source.get("address").asText(),
                "state.dir", "state",
                "num.stream.threads", 1,
                "enable.metrics.push", false,
                "consumer.isolation.level", "read_committed",
                "main.consumer.interceptor.classes", Commits.class.getName()));
        var topology = topology(given.get("job").asText(), source.get("topic").asText(), output);
        try (var streams = new KafkaStreams(topology, settings)) {
            streams.setUncaughtExceptionHandler(error -> {
                span.figures.completeExceptionally(error);
                return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
            });
            streams.start();
            return span.figures.join();
        }
    }

    public static void main(String[] arguments) throws IOException {
        JsonNode given = JSON.readTree(arguments[0]);
        JsonNode warmUp = given.get("warm_up");
        for (int pass = 0; pass < warmUp.get("passes").asInt(); pass++) {
            run(given, warmUp.get("application").asText() + "-" + pass, warmUp.get("output").asText());
        }
        var figures = new HashMap<>(run(given, given.get("application").asText(), given.get("output").asText()));
        Path status = Path.of("/proc/self/status");
        if (Files.exists(status)) {
            String kib = Files.readString(status).split("VmHWM:")[1].trim().split(" ")[0];
            figures.put("peak_mb", Long.parseLong(kib) * 1024 / 1e6);
        }
        System.out.println(JSON.writeValueAsString(figures));
    }

    static long cpuNanos() {
        return ((OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean()).getProcessCpuTime();
    }

    static Order read(byte[] data) {
        try {
            return ORDERS.readValue(data);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static byte[] write(Object value) {
        try {
            return JSON.writeValueAsBytes(value);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
