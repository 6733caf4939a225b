/* On the host, dlopen has run a module's constructors already. */
void hil_module_init(void)
{
}
