/* The compiled codec. python.py and records.py define what each function does, and layout.py the format.
 *
 * The input comes from the network. Records are read only through read_varint and read_blob, which check
 * every length, and a batch's header only after read_frame has found it whole. `make fuzz` tests that.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

enum {
    BASE_AT = 0, LENGTH_AT = 8, EPOCH_AT = 12, MAGIC_AT = 16, CRC_AT = 17, ATTRIBUTES_AT = 21,
    LAST_DELTA_AT = 23, FIRST_TIME_AT = 27, MAX_TIME_AT = 35, PRODUCER_AT = 43, PRODUCER_EPOCH_AT = 51,
    SEQUENCE_AT = 53, COUNT_AT = 57, RECORDS_AT = 61,
};
enum { COMPRESSION = 0x07, APPEND_TIME = 0x08, TRANSACTIONAL = 0x10, CONTROL = 0x20 };
enum { MAX_VARINT = 10, SHARED_HEADERS = 16, USUAL_BATCH = 16 << 10, MAX_OUTPUT = (1 << 30) - 1 };
enum { MANY_HEADERS = 1 << 19, EVENT_BYTES = 64 };

/* An attribute of an event, and where the events that make_event builds keep it. */
typedef struct {
    PyObject *name;
    Py_ssize_t slot;
} Field;

static PyObject *make_event, *no_headers, *origin_name;
static Field body_field, key_field, timestamp_field, headers_field;

static inline PyObject *get(PyObject *event, Field field) {
    bool is_ours = Py_IS_TYPE(event, (PyTypeObject *)make_event);
    PyObject *held = is_ours ? *(PyObject **)((char *)event + field.slot) : NULL;
    return held ? Py_NewRef(held) : PyObject_GetAttr(event, field.name);
}

static bool fail(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return false;
}

static bool damaged(void) { return fail("its records do not match their lengths"); }

/* ---- Numbers and hashes ---- */

static inline uint32_t big32(const uint8_t *p) {
    return (uint32_t)p[0] << 24 | (uint32_t)p[1] << 16 | (uint32_t)p[2] << 8 | p[3];
}

static inline int64_t big64(const uint8_t *p) { return (int64_t)((uint64_t)big32(p) << 32 | big32(p + 4)); }

static inline uint32_t little32(const uint8_t *p) {
    return (uint32_t)p[3] << 24 | (uint32_t)p[2] << 16 | (uint32_t)p[1] << 8 | p[0];
}

static void put_big(uint8_t *p, int size, int64_t value) {
    for (uint64_t rest = (uint64_t)value; size--; rest >>= 8) p[size] = (uint8_t)rest;
}

/* Wraps around as Java does. A signed overflow would be undefined. */
static inline int64_t add64(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }

static uint32_t crc_table[8][256];

static uint32_t crc32c_by_table(const uint8_t *p, Py_ssize_t size) {
    uint32_t crc = ~0u;
    for (; size >= 8; p += 8, size -= 8) {
        crc ^= little32(p);
        crc = crc_table[7][crc & 0xFF] ^ crc_table[6][crc >> 8 & 0xFF] ^ crc_table[5][crc >> 16 & 0xFF] ^
              crc_table[4][crc >> 24] ^ crc_table[3][p[4]] ^ crc_table[2][p[5]] ^ crc_table[1][p[6]] ^
              crc_table[0][p[7]];
    }
    while (size--) crc = crc_table[0][(crc ^ *p++) & 0xFF] ^ crc >> 8;
    return ~crc;
}

static uint32_t (*crc32c)(const uint8_t *, Py_ssize_t) = crc32c_by_table;

/* `make fuzz` also builds with PORTABLE, to test what other processors run. */
#if defined(__x86_64__) && defined(__GNUC__) && !defined(PORTABLE)
#define HAS_CRC_INSTRUCTION
__attribute__((target("sse4.2"))) static uint32_t crc32c_by_instruction(const uint8_t *p, Py_ssize_t size) {
    uint64_t crc = ~0u, word;
    for (; size >= 8; p += 8, size -= 8) {
        memcpy(&word, p, 8);
        crc = __builtin_ia32_crc32di(crc, word);
    }
    while (size--) crc = __builtin_ia32_crc32qi((uint32_t)crc, *p++);
    return ~(uint32_t)crc;
}
#endif

static void prepare_crc32c(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            if (bit % 8 == 7) crc_table[bit / 8][byte] = crc;
        }
    }
#ifdef HAS_CRC_INSTRUCTION
    if (__builtin_cpu_supports("sse4.2")) crc32c = crc32c_by_instruction;
#endif
}

static uint32_t murmur2_of(PyObject *key) {
    const uint8_t *p = (const uint8_t *)PyBytes_AS_STRING(key);
    Py_ssize_t size = PyBytes_GET_SIZE(key);
    const uint32_t mix = 0x5BD1E995;
    uint32_t state = 0x9747B28C ^ (uint32_t)size;
    for (; size >= 4; p += 4, size -= 4) {
        uint32_t word = little32(p) * mix;
        state = state * mix ^ (word ^ word >> 24) * mix;
    }
    if (size) {
        while (size--) state ^= (uint32_t)p[size] << 8 * size;
        state *= mix;
    }
    state = (state ^ state >> 13) * mix;
    return (state ^ state >> 15) & 0x7FFFFFFF;
}

static PyObject *murmur2(PyObject *Py_UNUSED(module), PyObject *key) {
    return PyBytes_Size(key) < 0 ? NULL : PyLong_FromLong((long)murmur2_of(key));
}

/* ---- Events that are to be sent ---- */

static PyTypeObject *event_data;
static newfunc new_in_python;

/* Stands in for EventData.__new__, and leaves to it all but a body and a key that are bytes already. */
static PyObject *new_event(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t unnamed = PyTuple_GET_SIZE(args), all = unnamed + (keywords ? PyDict_GET_SIZE(keywords) : 0);
    if (type != event_data || !unnamed || all > 2) return new_in_python(type, args, keywords);
    PyObject *body = PyTuple_GET_ITEM(args, 0), *key = Py_None;
    if (all == 2) key = unnamed == 2 ? PyTuple_GET_ITEM(args, 1) : PyDict_GetItem(keywords, key_field.name);
    if (!PyBytes_CheckExact(body) || !key || !(key == Py_None || PyBytes_CheckExact(key)))
        return new_in_python(type, args, keywords);
    PyObject *fields[] = {body, key, Py_None, Py_None, no_headers, Py_None};
    return PyObject_Vectorcall(make_event, fields, 6, NULL);
}

static inline PyObject *headers_of(PyObject *event) {
    PyObject *headers = get(event, headers_field);
    if (headers && !PyTuple_CheckExact(headers)) Py_SETREF(headers, PySequence_Tuple(headers));
    return headers;
}

/* Takes over the reference to `object`, which is NULL after an error. */
static inline bool add_length(Py_ssize_t *size, PyObject *object) {
    Py_ssize_t length = !object ? -1 : object == Py_None ? 0 : PyObject_Length(object);
    Py_XDECREF(object);
    *size += length;
    return length >= 0;
}

static inline bool add_size(Py_ssize_t *size, PyObject *event) {
    PyObject *headers = headers_of(event), *name, *value;
    bool ok = headers && add_length(size, get(event, body_field)) && add_length(size, get(event, key_field));
    for (Py_ssize_t n = 0; ok && n < PyTuple_GET_SIZE(headers); n++)
        ok = PyArg_UnpackTuple(PyTuple_GET_ITEM(headers, n), "a header", 2, 2, &name, &value) &&
             add_length(size, Py_NewRef(name)) && add_length(size, Py_NewRef(value));
    Py_XDECREF(headers);
    return ok;
}

static PyObject *size_of(PyObject *Py_UNUSED(module), PyObject *events) {
    if (!(events = PySequence_Tuple(events))) return NULL;
    Py_ssize_t size = EVENT_BYTES * PyTuple_GET_SIZE(events);
    bool ok = true;
    for (Py_ssize_t n = 0; ok && n < PyTuple_GET_SIZE(events); n++)
        ok = add_size(&size, PyTuple_GET_ITEM(events, n));
    Py_DECREF(events);
    return ok ? PyLong_FromSsize_t(size) : NULL;
}

static PyObject *partition_of(PyObject *key, Py_ssize_t count, PyObject *hash, PyObject *without_key) {
    if (PyBytes_Check(key) && PyBytes_GET_SIZE(key) && PyCFunction_Check(hash) &&
        PyCFunction_GET_FUNCTION(hash) == murmur2)
        return PyLong_FromSsize_t((Py_ssize_t)murmur2_of(key) % count);
    int has_key = PyObject_IsTrue(key);
    PyObject *number = has_key < 0 ? NULL : PyObject_CallOneArg(has_key ? hash : without_key, key);
    long long value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value == -1 && PyErr_Occurred() ? NULL : PyLong_FromLongLong((value % count + count) % count);
}

static PyObject *partitions(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *events, *hash, *without_key;
    int count;
    if (!PyArg_ParseTuple(args, "OiOO", &events, &count, &hash, &without_key) ||
        !(count > 0 || fail("there must be a partition")) || !(events = PySequence_Tuple(events)))
        return NULL;
    PyObject *found = PyList_New(0);
    for (Py_ssize_t n = 0; found && n < PyTuple_GET_SIZE(events); n++) {
        PyObject *key = get(PyTuple_GET_ITEM(events, n), key_field);
        PyObject *partition = key ? partition_of(key, count, hash, without_key) : NULL;
        if (!partition || PyList_Append(found, partition) < 0) Py_CLEAR(found);
        Py_XDECREF(key);
        Py_XDECREF(partition);
    }
    Py_DECREF(events);
    return found;
}

static bool add_to_group(PyObject *groups, PyObject *partition, PyObject *event) {
    PyObject *group = PyDict_GetItemWithError(groups, partition);
    if (group) return PyList_Append(group, event) == 0;
    group = PyErr_Occurred() ? NULL : Py_BuildValue("[O]", event);
    bool ok = group && PyDict_SetItem(groups, partition, group) == 0;
    Py_XDECREF(group);
    return ok;
}

static PyObject *by_partition(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *events, *numbers, *groups = NULL;
    if (!PyArg_ParseTuple(args, "OO", &events, &numbers) || !(events = PySequence_Tuple(events))) return NULL;
    if ((numbers = PySequence_Tuple(numbers)) &&
        (PyTuple_GET_SIZE(numbers) == PyTuple_GET_SIZE(events) || fail("each event needs one partition")))
        groups = PyDict_New();
    for (Py_ssize_t n = 0; groups && n < PyTuple_GET_SIZE(events); n++)
        if (!add_to_group(groups, PyTuple_GET_ITEM(numbers, n), PyTuple_GET_ITEM(events, n)))
            Py_CLEAR(groups);
    Py_DECREF(events);
    Py_XDECREF(numbers);
    return groups;
}

/* ---- Growing bytes ---- */

typedef struct {
    PyObject *bytes;
    Py_ssize_t size;
} Output;

static inline uint8_t *start_of(Output *out) { return (uint8_t *)PyBytes_AS_STRING(out->bytes); }

static bool reserve(Output *out, Py_ssize_t capacity) {
    /* Never in place, as _PyBytes_Resize would lose the bytes if it failed. */
    PyObject *larger = PyBytes_FromStringAndSize(NULL, Py_MAX(capacity, 1));
    if (!larger) return false;
    if (out->bytes) memcpy(PyBytes_AS_STRING(larger), start_of(out), (size_t)out->size);
    Py_XSETREF(out->bytes, larger);
    return true;
}

/* Makes the output longer by `size` bytes, and returns where they begin. */
static inline uint8_t *extend(Output *out, Py_ssize_t size) {
    if (size > PyBytes_GET_SIZE(out->bytes) - out->size) {
        if (size > MAX_OUTPUT - out->size) return fail("a batch cannot be larger than 1 GiB"), NULL;
        if (!reserve(out, out->size + Py_MIN(MAX_OUTPUT - out->size, out->size + size))) return NULL;
    }
    out->size += size;
    return start_of(out) + out->size - size;
}

static PyObject *finish(Output *out) {
    return _PyBytes_Resize(&out->bytes, out->size) < 0 ? NULL : Py_NewRef(out->bytes);
}

/* ---- Parsing ---- */

typedef struct {
    const uint8_t *at, *end;
} Cursor;

/* `data` is NULL for a null. */
typedef struct {
    const uint8_t *data;
    Py_ssize_t size;
} Blob;

typedef struct {
    int64_t time_delta, offset_delta, header_count;
    Blob key, value;
    Cursor headers;
} Record;

static inline bool read_varint(Cursor *in, int64_t *number) {
    uint64_t value = 0;
    for (int shift = 0; shift < 7 * MAX_VARINT && in->at < in->end; shift += 7) {
        uint8_t byte = *in->at++;
        value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) {
            *number = (int64_t)(value >> 1) ^ -(int64_t)(value & 1);
            return true;
        }
    }
    return false;
}

static inline bool read_blob(Cursor *in, Blob *blob) {
    int64_t size;
    if (!read_varint(in, &size) || size > in->end - in->at) return false;
    *blob = size < 0 ? (Blob){NULL, 0} : (Blob){in->at, (Py_ssize_t)size};
    in->at += blob->size;
    return true;
}

static inline bool read_header(Cursor *in, Blob *name, Blob *value) {
    return read_blob(in, name) && name->data && read_blob(in, value);
}

static inline bool read_record(Cursor *records, Record *record) {
    Blob whole, name, value;
    int64_t attributes;
    if (!read_blob(records, &whole) || !whole.data) return damaged();
    Cursor in = {whole.data, records->at};
    if (!(read_varint(&in, &attributes) && read_varint(&in, &record->time_delta) &&
          read_varint(&in, &record->offset_delta) && read_blob(&in, &record->key) &&
          read_blob(&in, &record->value) && read_varint(&in, &record->header_count)))
        return damaged();
    record->headers = in;
    for (int64_t n = 0; n < record->header_count; n++)
        if (!read_header(&in, &name, &value)) return damaged();
    return (record->header_count >= 0 && in.at == in.end) || damaged();
}

/* Whether all of the next batch is there. Its length may still be nonsense, which `has_header` tells. */
static bool read_frame(Cursor in, int64_t *size) {
    if (in.end - in.at < EPOCH_AT) return false;
    *size = EPOCH_AT + (int64_t)(int32_t)big32(in.at + LENGTH_AT);
    return *size <= in.end - in.at;
}

static bool has_header(const uint8_t *batch, int64_t size) {
    return (size >= RECORDS_AT && batch[MAGIC_AT] == 2) || fail("its header is not that of a record batch");
}

/* Checks a batch's records. It notes the most headers in one, and a key that would mark an abort. */
static bool check_records(Cursor in, int32_t count, int64_t *headers, bool *aborts) {
    Record record;
    while (count--) {
        if (!read_record(&in, &record)) return false;
        *headers = Py_MAX(*headers, record.header_count);
        if (aborts && record.key.size >= 4 && !record.key.data[2] && !record.key.data[3]) *aborts = true;
    }
    return in.at == in.end || damaged();
}

/* ---- A fetch reply to runs ---- */

typedef struct {
    PyObject *aborted, *aborting, *decompress;
    Output kept;
    long long next_offset, records, headers, timestamp, gap_before;
} Run;

static bool begin_aborted(Run *run, int64_t base) {
    for (Py_ssize_t left; (left = PyList_GET_SIZE(run->aborted));) {
        PyObject *last = PyList_GET_ITEM(run->aborted, left - 1), *producer;
        long long first_offset;
        if (!PyArg_ParseTuple(last, "O!L", &PyLong_Type, &producer, &first_offset)) return false;
        if (first_offset > base) break;
        if (PySet_Add(run->aborting, producer) < 0 || PyList_SetSlice(run->aborted, left - 1, left, NULL) < 0)
            return false;
    }
    return true;
}

/* Calls PySet_Contains or PySet_Discard with the batch's producer. */
static int in_aborting(int (*function)(PyObject *, PyObject *), Run *run, const uint8_t *batch) {
    PyObject *producer = PyLong_FromLongLong(big64(batch + PRODUCER_AT));
    int result = producer ? function(run->aborting, producer) : -1;
    Py_XDECREF(producer);
    return result;
}

static bool read_marker(Run *run, const uint8_t *batch, const uint8_t *records, Py_ssize_t size) {
    int32_t count = (int32_t)big32(batch + COUNT_AT);
    int64_t headers = 0;
    bool aborts = false;
    return check_records((Cursor){records, records + size}, count, &headers, &aborts) &&
           (!aborts || in_aborting(PySet_Discard, run, batch) >= 0);
}

static bool keep_records(Run *run, const uint8_t *batch, const uint8_t *records, Py_ssize_t size) {
    int32_t count = (int32_t)big32(batch + COUNT_AT);
    int64_t headers = 0;
    if (!check_records((Cursor){records, records + size}, count, &headers, NULL)) return false;
    if (headers > MANY_HEADERS && run->records) return fail("it must begin a run"); /* read_run clears this */
    uint8_t *copy = extend(&run->kept, RECORDS_AT + size);
    if (!copy) return false;
    memcpy(copy, batch, RECORDS_AT);
    memcpy(copy + RECORDS_AT, records, (size_t)size);
    put_big(copy + LENGTH_AT, 4, RECORDS_AT - EPOCH_AT + size);
    copy[ATTRIBUTES_AT + 1] &= (uint8_t)~COMPRESSION;
    run->records += count;
    run->headers = Py_MAX(run->headers, headers);
    run->timestamp = big64(batch + (batch[ATTRIBUTES_AT + 1] & APPEND_TIME ? MAX_TIME_AT : FIRST_TIME_AT));
    return true;
}

/* Calls read_marker or keep_records with the batch's records, decompressed. */
static inline bool with_records(bool (*function)(Run *, const uint8_t *, const uint8_t *, Py_ssize_t),
                                Run *run, const uint8_t *batch, Py_ssize_t size) {
    int compression = batch[ATTRIBUTES_AT + 1] & COMPRESSION;
    if (!compression) return function(run, batch, batch + RECORDS_AT, size - RECORDS_AT);
    PyObject *plain =
        PyObject_CallFunction(run->decompress, "iy#", compression, batch + RECORDS_AT, size - RECORDS_AT);
    Py_buffer view;
    bool ok = plain && PyObject_GetBuffer(plain, &view, PyBUF_SIMPLE) == 0;
    if (ok) {
        ok = view.len ? function(run, batch, view.buf, view.len) : damaged();
        PyBuffer_Release(&view);
    }
    Py_XDECREF(plain);
    return ok;
}

static bool add_batch(Run *run, const uint8_t *batch, Py_ssize_t size) {
    int64_t base = big64(batch + BASE_AT);
    int32_t last_delta = (int32_t)big32(batch + LAST_DELTA_AT), count = (int32_t)big32(batch + COUNT_AT);
    int flags = batch[ATTRIBUTES_AT + 1];
    if (crc32c(batch + ATTRIBUTES_AT, size - ATTRIBUTES_AT) != big32(batch + CRC_AT))
        return fail("its CRC does not match");
    if (base < 0 || base >= INT64_C(1) << 62 || last_delta < 0 || count < 0)
        return fail("its offsets are out of range");
    if (!begin_aborted(run, base)) return false;
    int64_t next_offset = base + last_delta + 1;
    if (count && flags & CONTROL) {
        if (!with_records(read_marker, run, batch, size)) return false;
    } else if (count && next_offset > run->next_offset) {
        int is_aborted = flags & TRANSACTIONAL ? in_aborting(PySet_Contains, run, batch) : 0;
        if (is_aborted < 0 || (!is_aborted && !with_records(keep_records, run, batch, size))) return false;
    }
    if (base > run->next_offset || count <= last_delta) run->gap_before = next_offset;
    run->next_offset = Py_MAX(run->next_offset, next_offset);
    return true;
}

static PyObject *read_run(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    Py_ssize_t at, max_bytes;
    Run run = {.timestamp = -1};
    if (!PyArg_ParseTuple(args, "y*nLnO!O!O", &data, &at, &run.next_offset, &max_bytes, &PyList_Type,
                          &run.aborted, &PySet_Type, &run.aborting, &run.decompress))
        return NULL;
    const uint8_t *start = data.buf;
    Py_ssize_t last = at;
    int32_t epoch = -1;
    int64_t size;
    bool ok = ((at >= 0 && at <= data.len) || fail("the position is outside the data")) &&
              reserve(&run.kept, Py_MIN(data.len - at - USUAL_BATCH, max_bytes) + USUAL_BATCH);
    while (ok && (at == last || run.kept.size < max_bytes) &&
           read_frame((Cursor){start + at, start + data.len}, &size)) {
        const uint8_t *batch = start + at;
        ok = has_header(batch, size);
        if (ok && at > last &&
            ((int32_t)big32(batch + EPOCH_AT) != epoch || big64(batch + BASE_AT) < run.next_offset))
            break;
        if ((ok = ok && add_batch(&run, batch, (Py_ssize_t)size))) {
            epoch = (int32_t)big32(batch + EPOCH_AT);
            last = at;
            at += (Py_ssize_t)size;
        }
    }
    if (!ok && at > last && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear(); /* the next call meets the same batch first */
        ok = true;
    }
    PyObject *result = NULL;
    if (ok)
        result = Py_BuildValue("NnnLiLLLL", finish(&run.kept), last, at, run.next_offset, epoch, run.records,
                               run.headers, run.timestamp, run.gap_before);
    Py_XDECREF(run.kept.bytes);
    PyBuffer_Release(&data);
    return result;
}

/* ---- A run to events ---- */

typedef struct {
    Blob name, value;
    PyObject *pair;
} Header;

typedef struct {
    PyObject_HEAD
    PyObject *run, *origin;
    /* The batches that follow, and the header and the rest of the current one. */
    Cursor batches, records;
    const uint8_t *batch;
    int32_t left;
    long long from_offset;
    /* Events mostly repeat the previous one's timestamp and headers, so they share those objects. */
    int64_t time;
    PyObject *time_object;
    Header headers[SHARED_HEADERS];
} Records;

static PyObject *records_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *run, *reader;
    long long count, from_offset;
    if (!PyArg_ParseTuple(args, "SLLO", &run, &count, &from_offset, &reader)) return NULL;
    Records *self = (Records *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    const uint8_t *start = (const uint8_t *)PyBytes_AS_STRING(run);
    self->run = Py_NewRef(run);
    self->batches = (Cursor){start, start + PyBytes_GET_SIZE(run)};
    self->from_offset = from_offset;
    if (!(self->origin = PyObject_GetAttr(reader, origin_name))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void records_dealloc(PyObject *object) {
    Records *self = (Records *)object;
    Py_XDECREF(self->run);
    Py_XDECREF(self->origin);
    Py_XDECREF(self->time_object);
    for (int n = 0; n < SHARED_HEADERS; n++) Py_XDECREF(self->headers[n].pair);
    Py_TYPE(object)->tp_free(object);
}

static inline PyObject *bytes_or_none(Blob blob) {
    return blob.data ? PyBytes_FromStringAndSize((const char *)blob.data, blob.size) : Py_NewRef(Py_None);
}

static inline bool same(Blob a, Blob b) {
    return a.size == b.size && !a.data == !b.data && (!a.size || !memcmp(a.data, b.data, (size_t)a.size));
}

/* These tuples hold only text and bytes, so the garbage collector need not look at them. */
static PyObject *untracked_tuple(Py_ssize_t size) {
    PyObject *tuple = PyTuple_New(size);
    if (tuple) PyObject_GC_UnTrack(tuple);
    return tuple;
}

static PyObject *build_header(Header *last, Blob name, Blob value) {
    bool same_name = last->pair && same(name, last->name);
    if (same_name && same(value, last->value)) return Py_NewRef(last->pair);
    PyObject *text = same_name ? Py_NewRef(PyTuple_GET_ITEM(last->pair, 0))
                               : PyUnicode_DecodeUTF8((const char *)name.data, name.size, "replace");
    PyObject *bytes = text ? bytes_or_none(value) : NULL, *pair = bytes ? untracked_tuple(2) : NULL;
    if (!pair) {
        Py_XDECREF(text);
        Py_XDECREF(bytes);
        return NULL;
    }
    PyTuple_SET_ITEM(pair, 0, text);
    PyTuple_SET_ITEM(pair, 1, bytes);
    Py_XDECREF(last->pair);
    *last = (Header){name, value, Py_NewRef(pair)};
    return pair;
}

static PyObject *build_headers(Records *self, Record *record) {
    if (!record->header_count) return Py_NewRef(no_headers);
    PyObject *headers = untracked_tuple((Py_ssize_t)record->header_count), *pair;
    for (Py_ssize_t n = 0; headers && n < record->header_count; n++) {
        Blob name, value;
        if ((read_header(&record->headers, &name, &value) || damaged()) &&
            (pair = build_header(&self->headers[n % SHARED_HEADERS], name, value)))
            PyTuple_SET_ITEM(headers, n, pair);
        else
            Py_CLEAR(headers);
    }
    return headers;
}

static PyObject *build_event(Records *self, Record *record, int64_t offset) {
    int64_t time = self->batch[ATTRIBUTES_AT + 1] & APPEND_TIME
                       ? big64(self->batch + MAX_TIME_AT)
                       : add64(big64(self->batch + FIRST_TIME_AT), record->time_delta);
    if (!self->time_object || time != self->time) {
        Py_XSETREF(self->time_object, PyLong_FromLongLong(time));
        self->time = time;
    }
    PyObject *event = NULL, *fields[6] = {[3] = Py_XNewRef(self->time_object), [5] = self->origin};
    if (fields[3] && (fields[0] = bytes_or_none(record->value)) && (fields[1] = bytes_or_none(record->key)) &&
        (fields[2] = PyLong_FromLongLong(offset)) && (fields[4] = build_headers(self, record)))
        event = PyObject_Vectorcall(make_event, fields, 6, NULL);
    for (int n = 0; n < 5; n++) Py_XDECREF(fields[n]);
    return event;
}

static bool next_batch(Records *self) {
    int64_t size;
    if (!read_frame(self->batches, &size)) return damaged();
    if (!has_header(self->batches.at, size)) return false;
    self->batch = self->batches.at;
    self->batches.at += size;
    self->records = (Cursor){self->batch + RECORDS_AT, self->batches.at};
    self->left = (int32_t)big32(self->batch + COUNT_AT);
    return true;
}

static bool add_next_event(Records *self, PyObject *events) {
    Record record;
    if (!read_record(&self->records, &record)) return false;
    self->left--;
    int64_t offset = add64(big64(self->batch + BASE_AT), record.offset_delta);
    if (offset < self->from_offset) return true;
    self->from_offset = INT64_MIN;
    PyObject *event = build_event(self, &record, offset);
    bool ok = event && PyList_Append(events, event) == 0;
    Py_XDECREF(event);
    return ok;
}

static PyObject *records_take(PyObject *object, PyObject *number) {
    Records *self = (Records *)object;
    Py_ssize_t wanted = PyNumber_AsSsize_t(number, NULL);
    PyObject *events = PyErr_Occurred() ? NULL : PyList_New(0);
    while (events && PyList_GET_SIZE(events) < wanted) {
        if (self->left <= 0 && self->batches.at == self->batches.end) break;
        if (!(self->left > 0 ? add_next_event(self, events) : next_batch(self))) Py_CLEAR(events);
    }
    return events;
}

static PyMethodDef records_methods[] = {{"take", records_take, METH_O, NULL}, {0}};

static PyTypeObject RecordsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eventproc.logs.codec.compiled.Records",
    .tp_basicsize = sizeof(Records),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = records_new,
    .tp_dealloc = records_dealloc,
    .tp_methods = records_methods,
};

/* ---- Events to a batch ---- */

typedef struct {
    Output out;
    Py_ssize_t max_bytes;
    int32_t count;
    int64_t first_time, max_time;
    bool full;
} Builder;

static inline int put_varint(uint8_t *p, int64_t number) {
    uint64_t value = (uint64_t)number << 1 ^ (number < 0 ? UINT64_MAX : 0);
    int size = 0;
    for (; value >= 0x80; value >>= 7) p[size++] = (uint8_t)(value | 0x80);
    p[size++] = (uint8_t)value;
    return size;
}

static inline bool write_varint(Output *out, int64_t number) {
    uint8_t *p = extend(out, MAX_VARINT);
    if (p) out->size -= MAX_VARINT - put_varint(p, number);
    return p != NULL;
}

static inline bool write_blob(Output *out, const void *data, Py_ssize_t size) {
    uint8_t *p = write_varint(out, size) ? extend(out, size) : NULL;
    if (p && size) memcpy(p, data, (size_t)size);
    return p != NULL;
}

static bool write_bytes_or_none(Output *out, PyObject *object) {
    if (object == Py_None) return write_varint(out, -1);
    if (PyBytes_Check(object)) return write_blob(out, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) return false;
    bool ok = write_blob(out, view.buf, view.len);
    PyBuffer_Release(&view);
    return ok;
}

static inline bool write_field(Output *out, PyObject *event, Field field) {
    PyObject *value = get(event, field);
    bool ok = value && write_bytes_or_none(out, value);
    Py_XDECREF(value);
    return ok;
}

static bool write_headers(Output *out, PyObject *event) {
    PyObject *headers = headers_of(event);
    bool ok = headers && write_varint(out, PyTuple_GET_SIZE(headers));
    for (Py_ssize_t n = 0; ok && n < PyTuple_GET_SIZE(headers); n++) {
        const char *name;
        Py_ssize_t size;
        PyObject *value;
        ok = PyArg_ParseTuple(PyTuple_GET_ITEM(headers, n), "s#O", &name, &size, &value) &&
             write_blob(out, name, size) && write_bytes_or_none(out, value);
    }
    Py_XDECREF(headers);
    return ok;
}

static bool write_record(Builder *batch, PyObject *event, int64_t now) {
    PyObject *given = get(event, timestamp_field);
    if (!given) return false;
    int64_t time = given == Py_None ? now : PyLong_AsLongLong(given);
    Py_DECREF(given);
    if (time == -1 && PyErr_Occurred()) return false;
    if (!batch->count) batch->first_time = batch->max_time = time;

    /* The record begins with its length, so it is written further on, and then moved. */
    Output *out = &batch->out;
    Py_ssize_t start = out->size;
    if (!(extend(out, MAX_VARINT) && write_varint(out, 0) &&
          write_varint(out, (int64_t)((uint64_t)time - (uint64_t)batch->first_time)) &&
          write_varint(out, batch->count) && write_field(out, event, key_field) &&
          write_field(out, event, body_field) && write_headers(out, event)))
        return false;
    Py_ssize_t size = out->size - start - MAX_VARINT;
    int prefix = put_varint(start_of(out) + start, size);
    batch->full = batch->count && start + prefix + size >= batch->max_bytes;
    if (batch->full) {
        out->size = start;
        return true;
    }
    memmove(start_of(out) + start + prefix, start_of(out) + start + MAX_VARINT, (size_t)size);
    out->size = start + prefix + size;
    batch->count++;
    batch->max_time = Py_MAX(batch->max_time, time);
    return true;
}

static bool write_part(Builder *batch, PyObject *part) {
    PyObject *events;
    Py_ssize_t index, end;
    long long now;
    bool ok = PyArg_ParseTuple(part, "OnL", &events, &index, &now) && (end = PySequence_Size(events)) >= 0;
    for (; ok && !batch->full && index < end; index++) {
        PyObject *event = PySequence_GetItem(events, index);
        ok = event && write_record(batch, event, now);
        Py_XDECREF(event);
    }
    return ok;
}

static PyObject *encode_batch(PyObject *Py_UNUSED(module), PyObject *args) {
    Builder batch = {.first_time = -1, .max_time = -1};
    PyObject *parts, *part, *result = NULL;
    long long producer;
    short epoch;
    int sequence, transactional;
    if (!PyArg_ParseTuple(args, "OnLhip", &parts, &batch.max_bytes, &producer, &epoch, &sequence,
                          &transactional) ||
        !(parts = PyObject_GetIter(parts)))
        return NULL;
    bool ok = reserve(&batch.out, USUAL_BATCH) && extend(&batch.out, RECORDS_AT);
    while (ok && !batch.full && (part = PyIter_Next(parts))) {
        ok = write_part(&batch, part);
        Py_DECREF(part);
    }
    if (!PyErr_Occurred()) {
        uint8_t *p = start_of(&batch.out);
        put_big(p + BASE_AT, 8, 0);
        put_big(p + LENGTH_AT, 4, batch.out.size - EPOCH_AT);
        put_big(p + EPOCH_AT, 4, -1);
        p[MAGIC_AT] = 2;
        put_big(p + ATTRIBUTES_AT, 2, transactional ? TRANSACTIONAL : 0);
        put_big(p + LAST_DELTA_AT, 4, Py_MAX(0, batch.count - 1));
        put_big(p + FIRST_TIME_AT, 8, batch.first_time);
        put_big(p + MAX_TIME_AT, 8, batch.max_time);
        put_big(p + PRODUCER_AT, 8, producer);
        put_big(p + PRODUCER_EPOCH_AT, 2, epoch);
        put_big(p + SEQUENCE_AT, 4, sequence);
        put_big(p + COUNT_AT, 4, batch.count);
        put_big(p + CRC_AT, 4, crc32c(p + ATTRIBUTES_AT, batch.out.size - ATTRIBUTES_AT));
        result = Py_BuildValue("Ni", finish(&batch.out), batch.count);
    }
    Py_XDECREF(batch.out.bytes);
    Py_DECREF(parts);
    return result;
}

/* ---- The module ---- */

static PyMethodDef functions[] = {
    {"read_run", read_run, METH_VARARGS, NULL},
    {"encode_batch", encode_batch, METH_VARARGS, NULL},
    {"murmur2", murmur2, METH_O, NULL},
    {"size_of", size_of, METH_O, NULL},
    {"partitions", partitions, METH_VARARGS, NULL},
    {"by_partition", by_partition, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "eventproc.logs.codec.compiled", .m_size = -1, .m_methods = functions,
};

static bool find_field(Field *field, const char *name) {
    PyObject *member = PyObject_GetAttrString(make_event, name);
    PyMemberDef *slot = member && Py_IS_TYPE(member, &PyMemberDescr_Type)
                            ? ((PyMemberDescrObject *)member)->d_member
                            : NULL;
    bool ok = member && ((slot && slot->type == T_OBJECT_EX) || fail("an event's fields must be slots"));
    if (ok) *field = (Field){PyUnicode_InternFromString(name), slot->offset};
    Py_XDECREF(member);
    return ok && field->name;
}

PyMODINIT_FUNC PyInit_compiled(void) {
    prepare_crc32c();
    PyObject *module = NULL, *events = PyImport_ImportModule("eventproc.model.events");
    if (events && (make_event = PyObject_GetAttrString(events, "make_event")) &&
        find_field(&body_field, "body") && find_field(&key_field, "key") &&
        find_field(&timestamp_field, "timestamp") && find_field(&headers_field, "_headers") &&
        (no_headers = PyTuple_New(0)) && (origin_name = PyUnicode_InternFromString("origin")) &&
        (event_data = (PyTypeObject *)PyObject_GetAttrString(events, "EventData")) &&
        (module = PyModule_Create(&definition)) && PyModule_AddType(module, &RecordsType) < 0)
        Py_CLEAR(module);
    if (module && event_data->tp_new != new_event) {
        new_in_python = event_data->tp_new;
        event_data->tp_new = new_event;
    }
    Py_XDECREF(events);
    return module;
}
