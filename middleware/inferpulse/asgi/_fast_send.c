/* An ASGI `send` that passes a stream's ordinary chunks on without running any Python of ours.
 *
 * It is optional, and decides nothing. While it is armed, it makes the comparison of
 * `StreamReader.feed` and counts the chunk. Every other message goes to `compiled_send.py`.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <string.h>

static struct {
    PyObject *body, *more_body, *answered_at, *chunks, *last_chunk_at;
    PyObject *send_in_python, *wait_for, *note_waiting, *note_returned, *note_client_gone;
} names;

/* Neither type has a tp_clear: any cycle also runs through a Python object, which has one. */

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    /* NULL while it is not armed. */
    PyObject *head, *tail;
    Py_ssize_t max_text, chunks;
    double until, usual_gap, last_at;
    PyObject *send, *clock, *record, *response, *wrapper;
} FastSend;

/* What a call returns. Like a coroutine, it does nothing until it is awaited. */
typedef struct {
    PyObject_HEAD
    FastSend *owner;
    PyObject *message;
    /* The coroutine that does the sending; NULL until the first step. */
    PyObject *inner;
    /* Set only while an ordinary chunk is with the server: when it was handed over, and, if it
     * has had to wait, what `note_waiting` returned. */
    PyObject *since, *waiting;
} Sending;

static int matches_template(FastSend *self, PyObject *chunk)
{
    Py_ssize_t head = PyBytes_GET_SIZE(self->head), tail = PyBytes_GET_SIZE(self->tail);
    Py_ssize_t size = PyBytes_GET_SIZE(chunk) - head - tail;
    if (size < 1 || size > self->max_text)
        return 0;
    const char *text = PyBytes_AS_STRING(chunk) + head;
    for (Py_ssize_t at = 0; at < size; at++)
        if (text[at] == '"' || text[at] == '\n' || text[at] == '\r')
            return 0;
    return memcmp(text - head, PyBytes_AS_STRING(self->head), head) == 0
        && memcmp(text + size, PyBytes_AS_STRING(self->tail), tail) == 0;
}

/* If the message is an ordinary chunk that came on time, counts it and returns the time.
 * Otherwise returns NULL with no error set, since Python then deals with it. */
static PyObject *count_if_ordinary(FastSend *self, PyObject *message)
{
    PyObject *chunk, *now = NULL, *answered_at = NULL, *chunks = NULL;
    int counted = PyDict_CheckExact(message)
        && PyDict_GetItemWithError(message, names.more_body) == Py_True
        && (chunk = PyDict_GetItemWithError(message, names.body)) && PyBytes_CheckExact(chunk)
        && self->head && matches_template(self, chunk)
        && (now = PyObject_CallNoArgs(self->clock)) && PyFloat_CheckExact(now)
        && PyFloat_AS_DOUBLE(now) < self->until
        && PyFloat_AS_DOUBLE(now) - self->last_at <= self->usual_gap
        && (answered_at = PyObject_GetAttr(self->record, names.answered_at)) == Py_None
        && (chunks = PyLong_FromSsize_t(self->chunks + 1))
        && PyObject_SetAttr(self->response, names.last_chunk_at, now) == 0
        && PyObject_SetAttr(self->response, names.chunks, chunks) == 0;
    Py_XDECREF(answered_at);
    Py_XDECREF(chunks);
    if (!counted) {
        PyErr_Clear();
        Py_XDECREF(now);
        return NULL;
    }
    self->chunks++;
    self->last_at = PyFloat_AS_DOUBLE(now);
    return now;
}

/* Calls a method of the wrapper, and keeps any exception that is on its way to the app. */
static PyObject *tell(Sending *self, PyObject *method, PyObject *first, PyObject *second)
{
    PyObject *type, *value, *traceback, *wrapper = self->owner->wrapper;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallMethodObjArgs(wrapper, method, first, second, NULL);
    if (!result)
        PyErr_WriteUnraisable(wrapper);
    PyErr_Restore(type, value, traceback);
    return result;
}

/* After each step of `inner`. A send that returns at its first step needs no report. */
static void report_step(Sending *self, int is_suspended)
{
    if (!self->since)
        return;
    if (is_suspended) {
        if (!self->waiting)
            self->waiting = tell(self, names.note_waiting, self->since, NULL);
        return;
    }
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_OSError))
        Py_XDECREF(tell(self, names.note_client_gone, NULL, NULL));
    if (self->waiting)
        Py_XDECREF(tell(self, names.note_returned, self->since, self->waiting));
    Py_CLEAR(self->since);
    Py_CLEAR(self->waiting);
}

static PyObject *send_in_python(FastSend *self, PyObject *message)
{
    return PyObject_CallMethodObjArgs(self->wrapper, names.send_in_python, self, message, NULL);
}

static PyObject *send_to_server(FastSend *self, PyObject *message)
{
    PyObject *awaitable = PyObject_CallOneArg(self->send, message);
    if (awaitable && !PyCoro_CheckExact(awaitable))
        Py_SETREF(awaitable, PyObject_CallMethodOneArg(self->wrapper, names.wait_for, awaitable));
    return awaitable;
}

static PySendResult Sending_step(PyObject *object, PyObject *value, PyObject **result)
{
    Sending *self = (Sending *)object;
    if (!self->inner) {
        self->since = count_if_ordinary(self->owner, self->message);
        self->inner = (self->since ? send_to_server : send_in_python)(self->owner, self->message);
    }
    *result = NULL;
    PySendResult status = self->inner ? PyIter_Send(self->inner, value, result) : PYGEN_ERROR;
    report_step(self, status == PYGEN_NEXT);
    return status;
}

/* NULL with no error set means that it has returned. */
static PyObject *resume(PyObject *self, PyObject *value)
{
    PyObject *result;
    if (Sending_step(self, value, &result) == PYGEN_RETURN)
        Py_CLEAR(result);
    return result;
}

/* From Python 3.12 on, `await` comes here. It needs no StopIteration, which is slow to make. */
static PyObject *Sending_next(PyObject *self) { return resume(self, Py_None); }

static PyObject *Sending_send(PyObject *self, PyObject *value)
{
    PyObject *result = resume(self, value);
    if (!result && !PyErr_Occurred())
        PyErr_SetNone(PyExc_StopIteration);
    return result;
}

/* `throw` or `close` of `inner`. One that has not begun is made now, and so never runs. */
static PyObject *interrupt(Sending *self, const char *name, PyObject *arguments)
{
    if (!self->inner && !(self->inner = send_in_python(self->owner, self->message)))
        return NULL;
    PyObject *method = PyObject_GetAttrString(self->inner, name);
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    Py_XDECREF(method);
    report_step(self, result && strcmp(name, "throw") == 0);
    return result;
}

static PyObject *Sending_throw(PyObject *self, PyObject *arguments)
{
    return interrupt((Sending *)self, "throw", arguments);
}

static PyObject *Sending_close(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return interrupt((Sending *)self, "close", NULL);
}

static int Sending_traverse(PyObject *object, visitproc visit, void *arg)
{
    Sending *self = (Sending *)object;
    Py_VISIT(self->owner);
    Py_VISIT(self->message);
    Py_VISIT(self->inner);
    return 0;
}

static void Sending_dealloc(PyObject *object)
{
    Sending *self = (Sending *)object;
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->owner);
    Py_DECREF(self->message);
    Py_XDECREF(self->inner);
    Py_XDECREF(self->since);
    Py_XDECREF(self->waiting);
    PyObject_GC_Del(self);
}

/* With these methods it is a `collections.abc.Coroutine`, so a task can be made of it. */
static PyMethodDef Sending_methods[] = {
    {"send", Sending_send, METH_O, NULL},
    {"throw", Sending_throw, METH_VARARGS, NULL},
    {"close", Sending_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyAsyncMethods Sending_async = {.am_await = PyObject_SelfIter, .am_send = Sending_step};

static PyTypeObject SendingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "inferpulse.asgi._fast_send.Sending",
    .tp_basicsize = sizeof(Sending),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_as_async = &Sending_async,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = Sending_next,
    .tp_methods = Sending_methods,
    .tp_traverse = Sending_traverse,
    .tp_dealloc = Sending_dealloc,
};

static PyObject *FastSend_call(PyObject *object, PyObject *const *values, size_t n, PyObject *named)
{
    if (PyVectorcall_NARGS(n) + (named ? PyTuple_GET_SIZE(named) : 0) != 1)
        return PyErr_Format(PyExc_TypeError, "send() takes one message");
    FastSend *self = (FastSend *)object;
    PyObject *message = values[0];
    if (!self->head)
        return send_in_python(self, message);
    Sending *sending = PyObject_GC_New(Sending, &SendingType);
    if (!sending)
        return NULL;
    sending->owner = (FastSend *)Py_NewRef(object);
    sending->message = Py_NewRef(message);
    sending->inner = sending->since = sending->waiting = NULL;
    PyObject_GC_Track(sending);
    return (PyObject *)sending;
}

static PyObject *FastSend_arm(PyObject *object, PyObject *arguments)
{
    FastSend *self = (FastSend *)object;
    PyObject *head, *tail;
    if (!PyArg_ParseTuple(arguments, "SSnnddd:arm", &head, &tail, &self->max_text, &self->chunks,
                          &self->last_at, &self->usual_gap, &self->until))
        return NULL;
    Py_XSETREF(self->tail, Py_NewRef(tail));
    Py_XSETREF(self->head, Py_NewRef(head));
    Py_RETURN_NONE;
}

static PyObject *FastSend_disarm(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    Py_CLEAR(((FastSend *)object)->head);
    Py_RETURN_NONE;
}

/* What it lacks, it takes from the wrapper's `send`. So `inspect` sees a coroutine function. */
static PyObject *FastSend_getattr(PyObject *object, PyObject *name)
{
    PyObject *found = PyObject_GenericGetAttr(object, name);
    if (found || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return found;
    PyErr_Clear();
    PyObject *method = PyObject_GetAttrString(((FastSend *)object)->wrapper, "send");
    found = method ? PyObject_GetAttr(method, name) : NULL;
    Py_XDECREF(method);
    return found;
}

static PyObject *FastSend_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named))
{
    PyObject *wrapper, *send, *clock, *record, *response;
    if (!PyArg_UnpackTuple(arguments, "FastSend", 5, 5, &wrapper, &send, &clock, &record, &response))
        return NULL;
    FastSend *self = (FastSend *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->call = FastSend_call;
    self->wrapper = Py_NewRef(wrapper);
    self->send = Py_NewRef(send);
    self->clock = Py_NewRef(clock);
    self->record = Py_NewRef(record);
    self->response = Py_NewRef(response);
    return (PyObject *)self;
}

static int FastSend_traverse(PyObject *object, visitproc visit, void *arg)
{
    FastSend *self = (FastSend *)object;
    Py_VISIT(self->wrapper);
    Py_VISIT(self->send);
    Py_VISIT(self->clock);
    Py_VISIT(self->record);
    Py_VISIT(self->response);
    return 0;
}

static void FastSend_dealloc(PyObject *object)
{
    FastSend *self = (FastSend *)object;
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->head);
    Py_XDECREF(self->tail);
    Py_DECREF(self->wrapper);
    Py_DECREF(self->send);
    Py_DECREF(self->clock);
    Py_DECREF(self->record);
    Py_DECREF(self->response);
    PyObject_GC_Del(self);
}

static PyMethodDef FastSend_methods[] = {
    {"arm", FastSend_arm, METH_VARARGS, NULL},
    {"disarm", FastSend_disarm, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject FastSendType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "inferpulse.asgi._fast_send.FastSend",
    .tp_basicsize = sizeof(FastSend),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = FastSend_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(FastSend, call),
    .tp_getattro = FastSend_getattr,
    .tp_methods = FastSend_methods,
    .tp_traverse = FastSend_traverse,
    .tp_dealloc = FastSend_dealloc,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_fast_send", .m_size = -1};

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit__fast_send(void)
{
    if (!(INTERN(body) && INTERN(more_body) && INTERN(answered_at) && INTERN(chunks)
          && INTERN(last_chunk_at) && INTERN(send_in_python) && INTERN(wait_for)
          && INTERN(note_waiting) && INTERN(note_returned) && INTERN(note_client_gone)))
        return NULL;
    PyObject *module = PyType_Ready(&SendingType) < 0 ? NULL : PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &FastSendType) < 0)
        Py_CLEAR(module);
    return module;
}
